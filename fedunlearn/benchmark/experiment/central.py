"""Runs a cell of an experiment without a federation."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedunlearn.benchmark.central.bench import Bench
from fedunlearn.benchmark.central.settings import Central
from fedunlearn.benchmark.central.splits import FILE, PARTS, Splits
from fedunlearn.benchmark.experiment.cache import Cache
from fedunlearn.benchmark.experiment.grid import Trial
from fedunlearn.benchmark.experiment.rows import ORIGINAL, Row, Work
from fedunlearn.configuration import Overrides, parse
from fedunlearn.errors import BadInput
from fedunlearn.methods import find_method
from fedunlearn.progress import Reporter
from fedunlearn.schema import Metrics, digest_of


class CentralBackend:
    def __init__(self, given: Overrides, cache: Cache, report: Reporter) -> None:
        settings = parse(Central, given)
        self._splits = splits = Splits.of(cache.dataset(settings), settings)
        self._bench = partial(Bench, splits, settings, cache.cache / "models", report)
        self._bench()
        self._cache = cache.cache
        self.settings, files = cache.portable(settings)
        self.data = digest_of([files, *(getattr(splits, part).digest() for part in PARTS)])
        self.model = digest_of([self.settings, self.data])

    def resolved(self, trial: Trial) -> dict[str, Any]:
        if trial.audit:
            raise BadInput(f"{trial.name} asks for an audit, which needs mode: federated.")
        if trial == ORIGINAL or (trial.method == "retrain" and not trial.given):
            return {}
        return find_method(trial.method, on_records=True).settings(trial.given).model_dump()

    @classmethod
    def run(cls, works: Sequence[Work[Self]]) -> Iterator[tuple[Row, Metrics]]:
        backend = works[0].backend
        bench, folder = backend._bench(), Path(backend._cache, "splits", backend.data)
        folder.mkdir(parents=True, exist_ok=True)
        backend._splits.save(folder / FILE)
        for work in works:
            if work.trial.method in ("original", "retrain"):
                fitted = bench.original if work.trial == ORIGINAL else bench.retrained
                model, seconds = fitted.model, fitted.seconds
            else:
                method = find_method(work.trial.method)
                model, seconds = bench.unlearn(method, method.settings(work.trial.given))
            yield work.row, bench.figures(model, seconds)
