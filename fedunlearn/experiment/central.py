"""Runs a cell of an experiment without a federation."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedunlearn.central.bench import Bench
from fedunlearn.central.settings import Central
from fedunlearn.central.splits import FILE, PARTS, Splits
from fedunlearn.configuration import Given, parse
from fedunlearn.documents import digest_of
from fedunlearn.experiment.grid import Trial
from fedunlearn.experiment.rows import ORIGINAL, Figures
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

    def resolved(self, trial: Trial) -> dict[str, Any]:
        if trial == ORIGINAL or (trial.method == "retrain" and not trial.given):
            return {}
        return find_method(trial.method, on_records=True).settings(trial.given).model_dump()

    def run(self, trials: Sequence[Trial], keep: Callable[[Trial, Figures], None]) -> None:
        bench, folder = self._bench(), Path(self._cache, "splits", self.data)
        folder.mkdir(parents=True, exist_ok=True)
        self._splits.save(folder / FILE)
        for trial in trials:
            if trial.method in ("original", "retrain"):
                fitted = bench.original if trial == ORIGINAL else bench.retrained
                model, seconds = fitted.model, fitted.seconds
            else:
                method = find_method(trial.method)
                model, seconds = bench.unlearn(method, method.settings(trial.given))
            keep(trial, bench.figures(model, seconds))
