"""`fedunlearn check`: reads a data set as `train` would, and trains nothing."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel
from typer import Exit, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import err, out, progress_bars, show_table
from fedunlearn.configuration import gather
from fedunlearn.data import summary
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.holdout import with_reference
from fedunlearn.data.listing import Unusable
from fedunlearn.data.records import Integers
from fedunlearn.data.sources import problems_of_splits, read_dataset, with_splits
from fedunlearn.errors import BadInput, one_line
from fedunlearn.federation.creation import check_cover, partition
from fedunlearn.formatting import counted
from fedunlearn.runtime.resources import check_fit
from fedunlearn.settings import Model, ModelSpec, Runtime, Settings
from fedunlearn.store.site import SPLITS, Site

SHEET = Path("contact-sheet.png")
MAX_EXAMPLES = 10
MIN_CLASS_SIZE = 3
Counts = dict[str, int]
"""Each class's name with its number of records."""


class DataReport(BaseModel):
    """What `check` found. The counts are of the records that have an image and a label."""

    classes: Counts = {}
    records: int = 0
    patients: int = 0
    duplicates: int = 0
    """The records whose image an earlier record has too."""
    image_size: int | None = None
    splits: dict[str, Counts] = {}
    clients: dict[str, Counts] = {}
    duplicate_ids: list[list[str]] = []
    patients_in_several_splits: list[str] = []
    nearly_flat_ids: list[str] = []
    problems: list[str] = []
    """Each is a reason for which `train` would refuse."""
    warnings: list[str] = []
    contact_sheet: Path | None = None


def check(
    dataset: options.Dataset = None,
    clients: Annotated[int | None, Option(metavar="K", help="How many clients (10).")] = None,
    seed: options.Seed = None,
    sheet: Annotated[
        Path | None, Option(metavar="FILE.png", help=f"Where the contact sheet goes ({SHEET}).")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Write each decoded image as DIR/ID.png.")
    ] = None,
    as_json: options.Json = False,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Show a data set as the model will see it, with every problem. Nothing is trained."""
    given = gather(config, pairs or [], dataset=dataset, clients=clients, seed=seed)
    settings = Settings.for_new_federation(given)
    _check_outputs(settings, sheet, save)
    report = DataReport()
    if data := _read(settings, report):
        flat = summary.flat_rows(data.records)
        _describe(data, flat, report)
        _plan_training(data, settings, report)
        if save:
            summary.save_images(data, save)
        _write_sheet(data, flat, sheet or SHEET, report)
    if as_json:
        print(json.dumps(report.model_dump(), indent=2, default=str))
    else:
        _show(data, report)
    if report.problems:
        raise Exit(BadInput.exit_code)


def _check_outputs(settings: Settings, sheet: Path | None, save: Path | None) -> None:
    if sheet:
        if sheet.suffix.lower() != ".png" or not sheet.parent.is_dir():
            raise BadInput(f"--sheet needs a .png file in a folder that exists, not {sheet}.")
        summary.check_replaceable(sheet)
    if save and save.exists() and not save.is_dir():
        raise BadInput(f"--save needs a folder, and {save} is a file.")
    if save and settings.is_path and save.resolve().is_relative_to(settings.dataset):
        raise BadInput(f"{save} lies in the data set, and would become part of it.")


@contextmanager
def _noting_problems(report: DataReport) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        report.problems.append(" ".join([one_line(error), *error.details]))


def _read(settings: Settings, report: DataReport) -> Dataset | None:
    """Return as much of the data set as can be read, with its splits drawn."""
    near = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    with _noting_problems(report), progress_bars() as progress:
        try:
            data = read_dataset(settings, near=near, report=progress)
        except Unusable as error:
            report.problems += error.details
            data = error.readable
        if len(data):
            data = with_splits(data, settings)
            report.problems += problems_of_splits(data, settings)
            return with_reference(data, settings.seed)
    return None


def _describe(data: Dataset, flat: Integers, report: DataReport) -> None:
    groups = summary.duplicate_groups(data.records)
    report.classes, report.records = summary.class_counts(data), len(data)
    report.patients, report.image_size = summary.count_patients(data), data.image_size
    report.splits = {s: summary.class_counts(data.part(s)) for s in SPLITS if s in data.splits}
    report.duplicates = sum(len(group) - 1 for group in groups)
    report.duplicate_ids = [data.ids[group].tolist() for group in groups]
    report.patients_in_several_splits = data.overlapping_patients
    report.nearly_flat_ids = data.ids[flat].tolist()
    report.warnings += dict.fromkeys([*data.notes, *summary.notes_on_images(groups, flat)])
    for name, count in report.classes.items():
        if count < MIN_CLASS_SIZE:
            report.warnings.append(f'The class "{name}" has {counted(count)}; is it misspelt?')
    for what, column in {"labels": data.records.labels, "splits": data.splits}.items():
        if mixed := sum(len(np.unique(column[group])) > 1 for group in groups):
            report.warnings.append(f"The copies of {counted(mixed)} have different {what}.")


def _plan_training(data: Dataset, settings: Settings, report: DataReport) -> None:
    """Take the steps that `train` takes before its first round, and note each refusal."""
    if "train" in data.splits:
        with _noting_problems(report):
            shares, _ = partition(data, settings)
            report.clients = {
                name: summary.class_counts(share.part("train")) for name, share in shares.items()
            }
            for name, share in shares.items():
                Site.simulated(Path(), name)  # refuses a name that cannot be a folder's
                if settings.is_ridge:
                    check_cover(name, share, lambda notice: report.warnings.append(notice.text))
    if settings.runtime != Runtime():
        with _noting_problems(report):
            check_fit(settings.runtime)
    if settings.model != Model():
        from fedunlearn.models.weights_file import checked_start

        model_spec = ModelSpec.of(settings.model, data.classes, data.image_size, settings.seed)
        with _noting_problems(report):
            checked_start(model_spec, settings.model.weights)


def _write_sheet(data: Dataset, flat: Integers, file: Path, report: DataReport) -> None:
    try:
        summary.check_replaceable(file)
        summary.write_png(file, summary.contact_sheet(data, flat))
        report.contact_sheet = file.resolve()
    except (BadInput, OSError) as error:
        report.warnings.append(f"No contact sheet was written; see --sheet. {one_line(error)}")


def _show(data: Dataset | None, report: DataReport) -> None:
    if data:
        out.print("\n".join(summary.summary_lines(data)))
        _show_counts(report)
        out.print(f"Patients: {report.patients or 'none are named'}.")
        _show_examples("Patients in several splits", report.patients_in_several_splits)
        groups = [" = ".join(ids[:MAX_EXAMPLES]) for ids in report.duplicate_ids]
        _show_examples("Duplicates", groups, report.duplicates)
        _show_examples("Nearly flat", report.nearly_flat_ids)
    if report.contact_sheet:
        out.print(f"Contact sheet: {report.contact_sheet}")
    for warning in report.warnings:
        err.print(warning, style="yellow")
    for problem in report.problems:
        err.print(problem, style="red")
    count = len(report.problems)
    verdict = f"{counted(count, 'problem')}: `train` would refuse this data set."
    out.print(verdict if count else "No problems: `train` would take this data set.")


def _show_counts(report: DataReport) -> None:
    rows = (
        [name, *(f"{counts[name]:,}" for counts in report.splits.values()), f"{total:,}"]
        for name, total in report.classes.items()
    )
    show_table(["class", *report.splits, "all"], rows)
    for client, counts in report.clients.items():
        held = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
        out.print(f"{client} trains on {sum(counts.values()):,}: {held or 'nothing'}.")


def _show_examples(title: str, examples: Sequence[str], count: int | None = None) -> None:
    out.print(f"{title}: {len(examples) if count is None else count}.")
    for example in examples[:MAX_EXAMPLES]:
        out.print(f"  {example}")
    if len(examples) > MAX_EXAMPLES:
        out.print("  ... --json lists them all.")
