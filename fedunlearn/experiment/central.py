"""Runs a cell of an experiment without a federation."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedunlearn.central.bench import Bench
from fedunlearn.central.settings import Central
from fedunlearn.central.splits import FILE, PARTS, Splits
from fedunlearn.configuration import Given, parse
from fedunlearn.documents import Figures, digest_of
from fedunlearn.errors import BadInput
from fedunlearn.experiment.grid import Trial
from fedunlearn.experiment.rows import ORIGINAL, Row, Work
from fedunlearn.experiment.shelf import Shelf
from fedunlearn.methods import find_method
from fedunlearn.progress import Reporter


class CentralStation:
    def __init__(self, given: Given, shelf: Shelf, report: Reporter) -> None:
        settings = parse(Central, given)
        self._splits = splits = Splits.of(shelf.dataset(settings), settings)
        self._bench = partial(Bench, splits, settings, shelf.cache / "models", report)
        self._bench()
        self._cache = shelf.cache
        self.settings, files = shelf.portable(settings)
        self.data = digest_of([files, *(getattr(splits, part).digest() for part in PARTS)])
        self.model = digest_of([self.settings, self.data])

    def resolved(self, trial: Trial) -> dict[str, Any]:
        if trial.audit:
            raise BadInput(f"{trial.name} asks for an audit, which needs mode: federated.")
        if trial == ORIGINAL or (trial.method == "retrain" and not trial.given):
            return {}
        return find_method(trial.method, on_records=True).settings(trial.given).model_dump()

    @classmethod
    def run(cls, works: Sequence[Work[Self]]) -> Iterator[tuple[Row, Figures]]:
        station = works[0].station
        bench, folder = station._bench(), Path(station._cache, "splits", station.data)
        folder.mkdir(parents=True, exist_ok=True)
        station._splits.save(folder / FILE)
        for work in works:
            if work.trial.method in ("original", "retrain"):
                fitted = bench.original if work.trial == ORIGINAL else bench.retrained
                model, seconds = fitted.model, fitted.seconds
            else:
                method = find_method(work.trial.method)
                model, seconds = bench.unlearn(method, method.settings(work.trial.given))
            yield work.row, bench.figures(model, seconds)
