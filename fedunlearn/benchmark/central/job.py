"""Runs `fedunlearn central`, from checking its input to writing its files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedunlearn.benchmark.central.benchmark import CentralBenchmark
from fedunlearn.benchmark.central.neighbours import draw_neighbours
from fedunlearn.benchmark.central.settings import Central
from fedunlearn.benchmark.central.splits import FILE, Splits
from fedunlearn.benchmark.provenance import provenance
from fedunlearn.configuration import Overrides, Section, keys, parse, split_off
from fedunlearn.data.sources import load_dataset
from fedunlearn.files import make_private, write_atomically
from fedunlearn.methods import PREFIX, Method, find_method
from fedunlearn.models.weights_file import serialize_model
from fedunlearn.progress import Notice, Progress, Reporter
from fedunlearn.schema import Metrics
from fedunlearn.store.lock import check_own, locked

RESULTS = "results.json"
WITHHELD = "The nearest neighbours were not drawn, as that copies your images; use --images."


def run_central(
    directory: Path, names: Sequence[str], given: Overrides, report: Reporter, *, images: bool
) -> dict[str, Any]:
    """Apply and score each method. Everything is checked before anything is written or trained."""
    # The gold model is in every table, so naming `retrain` adds nothing.
    methods = [find_method(name, on_records=True) for name in names if name != "retrain"]
    own, given = split_off(given, PREFIX, *(f"{method.name}." for method in methods))
    chosen, settings = dict(_method_settings(methods, own)), parse(Central, given)
    check_own(directory, "not from `central`", signs=[FILE])
    dataset = load_dataset(settings, near=directory)
    splits = Splits.of(dataset, settings, directory / FILE)
    benchmark = CentralBenchmark(splits, settings, directory / "models", report)
    for note in dataset.notes:
        report(Notice(text=note))

    make_private(directory)
    with locked(directory):
        splits.save(directory / FILE)
        document = {
            "results": list(_results(benchmark, chosen, directory / "unlearned", report)),
            "records": {name: len(getattr(splits, name)) for name in ("forget", "retain", "test")},
            "settings": settings.model_dump(),
        } | provenance(settings.runtime)
        write_atomically(directory / RESULTS, json.dumps(document, indent=2).encode())
        if images or settings.is_published:
            draw_neighbours(benchmark.original.model, splits, directory / "neighbours")
        else:
            report(Notice(text=WITHHELD))
    return document


def _method_settings(
    methods: Sequence[Method], given: Overrides
) -> Iterator[tuple[Method, Section]]:
    """Give `method.KEY` to each method that has the key, and `NAME.KEY` to that one alone."""
    known = {method: set(keys(method.module.Settings, PREFIX)) for method in methods}
    shared, _ = split_off(given, PREFIX)
    strays = shared.keys() - set().union(*known.values())
    for method in methods:
        own = {key: value for key, value in shared.items() if key in known[method] | strays}
        for key, value in split_off(given, f"{method.name}.")[0].items():
            own[PREFIX + key.removeprefix(f"{method.name}.")] = value
        yield method, method.settings(own)


def _results(
    benchmark: CentralBenchmark, chosen: dict[Method, Section], folder: Path, report: Reporter
) -> Iterator[Metrics]:
    for name, fitted in {"original": benchmark.original, "retrain": benchmark.retrained}.items():
        figures = benchmark.figures(fitted.model, fitted.seconds)
        yield {"method": name, **figures, "weights": str(fitted.file)}
    folder.mkdir(exist_ok=True)
    for done, (method, settings) in enumerate(chosen.items()):
        report(Progress(task="Unlearning", done=done, total=len(chosen), detail=method.name))
        model, seconds = benchmark.unlearn(method, settings)
        figures, file = benchmark.figures(model, seconds), folder / f"{method.name}.safetensors"
        file.unlink(missing_ok=True)
        if not figures.get("diverged"):
            write_atomically(
                file,
                serialize_model(
                    model, benchmark.model_spec, benchmark.splits.classes, method=method.name
                ),
            )
            figures["weights"] = str(file)
        yield {"method": method.name, **figures, "settings": settings.model_dump()}
    report(Progress(task="Unlearning", done=len(chosen), total=len(chosen)))
