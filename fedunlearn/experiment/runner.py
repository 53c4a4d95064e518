"""Runs what a grid still lacks, and writes its results."""

from pathlib import Path

from fedunlearn.configuration import parse, split_off
from fedunlearn.documents import digest_of
from fedunlearn.errors import BadInput
from fedunlearn.experiment.central import CentralStation
from fedunlearn.experiment.federated import FederatedStation
from fedunlearn.experiment.grid import Cell, Grid, Trial
from fedunlearn.experiment.plots import write_plots
from fedunlearn.experiment.rows import (
    ORIGINAL,
    RETRAIN,
    Row,
    Station,
    Work,
    finished_rows,
    write_rows,
)
from fedunlearn.experiment.shelf import Shelf
from fedunlearn.experiment.tables import write_tables
from fedunlearn.progress import Progress, Reporter
from fedunlearn.provenance import provenance
from fedunlearn.settings import Runtime
from fedunlearn.store.lock import locked


def run_grid(grid: Grid, directory: Path, report: Reporter) -> list[Path]:
    """Check every cell and trial first, so that no mistake shows only after hours of training."""
    if directory.is_file():
        raise BadInput(f"{directory} is a file; --out needs a directory.")
    shelf = Shelf(directory / "cache")
    works = [work for cell in grid.cells for work in _works(grid, cell, shelf, report)]
    wanted = [work.row for work in works]

    shelf.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(shelf.cache):
        known = {row.key: row for row in finished_rows(directory)}

        def tell() -> None:
            done = sum(row.key in known for row in wanted)
            report(Progress(task=grid.name, done=done, total=len(wanted)))

        tell()
        missing = {work.row.key: work for work in works if work.row.key not in known}.values()
        for model in dict.fromkeys(work.station.model for work in missing):
            together = [work for work in missing if work.station.model == model]
            for row, figures in together[0].station.run(together):
                known[row.key] = row.model_copy(update={"figures": figures})
                write_rows(shelf.cache / "rows" / f"{row.key}.json", [known[row.key]])
                tell()

        # A row that another experiment measured may have had other names there.
        names = {"scenario", "name"}
        results = [known[r.key].model_copy(update=r.model_dump(include=names)) for r in wanted]
        write_rows(file := directory / f"{grid.name}.json", results, title=grid.title)
        return [
            file,
            *write_tables(grid, results, directory),
            *write_plots(grid, results, directory),
        ]


def _works(grid: Grid, cell: Cell, shelf: Shelf, report: Reporter) -> list[Work[Station]]:
    trials = [ORIGINAL, *cell.trials]
    if grid.mode == "central" and all(trial.method != "retrain" for trial in trials):
        trials.insert(1, RETRAIN)
    kind = CentralStation if grid.mode == "central" else FederatedStation
    station: Station = kind(cell.given, shelf, report)
    return [Work(station, trial, _blank(grid, cell, station, trial)) for trial in trials]


def _blank(grid: Grid, cell: Cell, station: Station, trial: Trial) -> Row:
    resolved = station.resolved(trial)
    runtime = parse(Runtime, split_off(cell.given, "runtime.")[0], prefix="runtime.")
    return Row(
        key=digest_of([grid.mode, station.data, station.settings, trial.method, resolved]),
        dataset=station.settings["dataset"],
        scenario=cell.scenario,
        seed=station.settings["seed"],
        name=trial.name,
        method=trial.method,
        figures={},
        settings=station.settings,
        method_settings=resolved,
        **provenance(runtime),
    )
