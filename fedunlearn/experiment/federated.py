"""Runs a cell of an experiment on a simulated federation: one dry run for each method."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from fedunlearn import intake
from fedunlearn.configuration import Given, Section, dotted, parse, split_off
from fedunlearn.data.dataset import class_index, client_name
from fedunlearn.data.id_list import read_ids
from fedunlearn.data.partition import assign_clients
from fedunlearn.documents import digest_of
from fedunlearn.errors import BadInput
from fedunlearn.experiment.grid import Trial
from fedunlearn.experiment.rows import ORIGINAL, Figures
from fedunlearn.experiment.shelf import Shelf
from fedunlearn.job import Forget, Job, Plan, Train
from fedunlearn.methods import Needs, find_method
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.progress import Issued, News, Reporter
from fedunlearn.randomness import stream
from fedunlearn.receipt import Receipt, Score
from fedunlearn.running import run_job
from fedunlearn.scoring import score
from fedunlearn.settings import Location, Runtime, Settings
from fedunlearn.simulation.founding import MARKED, open_or_found
from fedunlearn.simulation.resources import check_fit
from fedunlearn.store.federation import Federation

REQUEST = "request."


class Wish(Section):
    """A scenario's request: the flags of `forget`, and two more that need no file."""

    client: str = "client-0"
    records: Location | None = None
    patient: str | None = None
    label: str | None = Field(None, alias="class")
    all: bool = False
    marked: bool = False
    sample: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if sum(value not in (None, False) for key, value in self if key != "client") != 1:
            raise ValueError("give one of records, patient, class, all, marked and sample")
        return self


class FederatedStation:
    def __init__(self, given: Given, shelf: Shelf, report: Reporter) -> None:
        asked, given = split_off(given, REQUEST)
        self._wish, self._settings = parse(Wish, asked, prefix=REQUEST), parse(Settings, given)
        self._report = report
        check_fit(self._settings.runtime)
        dataset = shelf.dataset(self._settings)
        client_name(self._wish.client, assign_clients(dataset.part("train"), self._settings)[0])
        if self._wish.label is not None:
            class_index(self._wish.label, dataset.classes)
        if self._wish.marked and not self._settings.scenario.marker:
            raise BadInput("request.marked needs a marker; set scenario.marker.share.")

        training, files = shelf.portable(self._settings)
        names = [dataset.ids, dataset.splits, dataset.patients, dataset.clients]
        data = digest_of([files, dataset.records.digest(), *(column.tolist() for column in names)])
        self._directory = shelf.cache / "federations" / digest_of([training, data])
        # The ids of a request decide its result, but a table must not hold them.
        named = self._wish.records and read_ids(Path(self._wish.records))
        shown = self._wish.model_dump(exclude={"records", "patient"}, exclude_defaults=True)
        self.settings = training | dotted(shown, REQUEST)
        self.data = digest_of([data, named, self._wish.patient])

    def resolved(self, trial: Trial) -> dict[str, Any]:
        if trial == ORIGINAL:
            return {}
        plan, method = self._plan(trial), find_method(trial.method)
        if method.needs is Needs.HISTORY and not self._settings.store_updates:
            raise BadInput(f"{method.name} needs store-updates: true among the settings.")
        options = plan.options.model_dump(exclude={"runtime", "test_figures", "audit"})
        return method.settings(plan.settings).model_dump() | dotted(options)

    def run(self, trials: Sequence[Trial], keep: Callable[[Trial, Figures], None]) -> None:
        methods = [trial for trial in trials if trial != ORIGINAL]
        waiting = iter(methods)

        def report(news: News) -> None:
            self._report(news)
            if isinstance(news, Issued):
                keep(next(waiting), _figures_of(news.receipt))

        with open_or_found(self._directory, self._settings, report) as federation:
            draft = intake.check(federation, self._ask(federation))
            steps: list[Train | Forget] = [Train(rounds=self._settings.rounds)]
            steps += [self._plan(t).serving(draft.request, federation.state) for t in methods]
            with intake.filed(federation, draft, dry_run=True):
                run_job(federation, Job(runtime=self._settings.runtime, steps=steps), report)
            if ORIGINAL in trials:
                keep(ORIGINAL, _figures_of_original(federation, draft.request.label))

    def _plan(self, trial: Trial) -> Plan:
        given = trial.given | {"test-figures": True}
        return Plan.checked(trial.method, given, self._settings.guard, audit=False, dry_run=True)

    def _ask(self, federation: Federation) -> intake.Ask:
        wish, site = (
            self._wish,
            federation.site(client_name(self._wish.client, federation.state.clients)),
        )
        ask = intake.Ask(site.name, None, wish.patient, wish.label, wish.all)
        if wish.sample:
            ids = stream(self._settings.seed, "sample").permutation(
                np.array(site.index.columns["ids"])
            )
            (site.directory / "sample.txt").write_text("\n".join(ids[: wish.sample]), "utf-8")
            return replace(ask, records=site.directory / "sample.txt")
        if wish.marked:
            return replace(ask, records=site.directory / MARKED)
        return replace(ask, records=Path(wish.records)) if wish.records else ask


def _figures_of_original(federation: Federation, retired: int | None) -> Figures:
    """A retired class is left out, as it is for the candidates."""
    state = federation.state
    assert state.model is not None
    model = Classifier.build(state.blueprint, Hardware.choose(Runtime(device="cpu")))
    model.load(federation.checkpoints.load(state.model))
    figures = _test_figures(score(model, federation, [] if retired is None else [retired]))
    return figures | {"seconds": sum(trained.seconds for trained in state.rounds)}


def _figures_of(receipt: Receipt) -> Figures:
    own = receipt.forget_set.accuracy if receipt.forget_set else None
    return (_test_figures(receipt.test) if receipt.test else {"diverged": True}) | {
        "forget_accuracy": own.after if own else None,
        "seconds": receipt.seconds.unlearning,
        "verdict": receipt.verdict,
        "status": receipt.status,
        "validation": {"accuracy": receipt.validation.after and receipt.validation.after.accuracy},
    }


def _test_figures(test: Score) -> Figures:
    return {
        "accuracy": test.accuracy,
        "f1": test.weighted_f1,
        "marker_success": test.marker_success,
    }
