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
    Figures,
    Row,
    Station,
    finished_rows,
    write_rows,
)
from fedunlearn.experiment.shelf import Shelf
from fedunlearn.experiment.tables import write_tables
from fedunlearn.progress import Progress, Reporter
from fedunlearn.provenance import provenance
from fedunlearn.settings import Runtime
from fedunlearn.store.federation import locked


def run_grid(grid: Grid, directory: Path, report: Reporter) -> list[Path]:
    """Check every cell and trial first, so that no mistake shows only after hours of training."""
    if directory.is_file():
        raise BadInput(f"{directory} is a file; --out needs a directory.")
    shelf, trials = Shelf(directory / "cache"), [ORIGINAL, *grid.trials]
    if grid.mode == "central" and all(trial.method != "retrain" for trial in trials):
        trials.insert(1, RETRAIN)
    kind = CentralStation if grid.mode == "central" else FederatedStation
    stations: list[Station] = [kind(cell.given, shelf, report) for cell in grid.cells]
    blanks = [
        {trial.name: _blank(grid, cell, station, trial) for trial in trials}
        for cell, station in zip(grid.cells, stations, strict=True)
    ]
    wanted = [row for rows in blanks for row in rows.values()]

    shelf.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(shelf.cache):
        known = {row.key: row for row in finished_rows(directory)}

        def tell() -> None:
            done = sum(row.key in known for row in wanted)
            report(Progress(task=grid.name, done=done, total=len(wanted)))

        tell()
        for station, rows in zip(stations, blanks, strict=True):

            def keep(trial: Trial, figures: Figures, rows: dict[str, Row] = rows) -> None:
                row = rows[trial.name].model_copy(update={"figures": figures})
                write_rows(shelf.cache / "rows" / f"{row.key}.json", [row])
                known[row.key] = row
                tell()

            if missing := [trial for trial in trials if rows[trial.name].key not in known]:
                station.run(missing, keep)

        # A row that another experiment measured may have had other names there.
        names = {"scenario", "name"}
        results = [known[r.key].model_copy(update=r.model_dump(include=names)) for r in wanted]
        write_rows(file := directory / f"{grid.name}.json", results, title=grid.title)
        return [
            file,
            *write_tables(grid, results, directory),
            *write_plots(grid, results, directory),
        ]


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
