"""The stored things that strategies use: updates, retrainings, and a simulation's records."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save

from fedunlearn.data.cache import pool
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.job import Forget
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.progress import Notice
from fedunlearn.request import Request
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.events import Retrained, Updates
from fedunlearn.store.federation import Federation
from fedunlearn.store.site import Site
from fedunlearn.weights import Weights, parameter_vector
from server.run import Run
from strategies.assignment import Retraining
from strategies.roster import Roster

LARGEST = np.finfo(np.float16).max


def announce_disk_cost(run: Run, weights: Weights, rounds: int) -> None:
    clients = max(1, round(run.state.settings.training.fraction * len(run.state.active)))
    size = 2 * len(parameter_vector(weights)) * clients * rounds
    free = shutil.disk_usage(run.federation.directory).free
    cost = f"store-updates will write {size / 1e6:,.0f} MB; {free / 1e6:,.0f} MB is free."
    if size > free:
        raise Failure(cost)
    run.report(Notice(text=cost))


def store_updates(
    federation: Federation,
    server_round: int,
    start: Weights,
    results: Mapping[str, tuple[Weights, int]],
) -> Updates:
    """Save what each client changed in a round, in half precision."""
    origin = parameter_vector(start)
    changes = {
        str(place): (parameter_vector(weights) - origin).clip(-LARGEST, LARGEST).astype(np.float16)
        for place, (weights, _) in enumerate(results.values())
    }
    return Updates(
        file=federation.updates.save(changes, f"round-{server_round:04}"),
        records={client: count for client, (_, count) in results.items()},
    )


@dataclass(frozen=True)
class FederationArchive:
    federation: Federation
    request: str
    dry_run: bool

    def start(self) -> Weights | None:
        return self.federation.start()

    def pooled(self, roster: Roster, request: Request) -> tuple[Records, Records, Records]:
        federation, parts = self.federation, []
        for site in filter(Site.exists, map(federation.site, roster.active)):
            for filed in roster.state.requests_of(site.name):
                site.exclude(roster.state.requests[filed])
            trial = roster.trial if roster.trial and roster.trial.client == site.name else None
            parts.append(site.retained(retired=roster.retired, trial=trial))
        forget = federation.site(request.client).forget_set(request)
        unseen = federation.split("reference") or federation.split("validation")
        return forget, pool([forget[:0], *parts], federation.directory), unseen

    def updates(self) -> Iterator[Round]:
        for stored in self.federation.state.updates:
            changes, clients = self.federation.updates.load(stored.file), stored.records.items()
            yield {name: (changes[str(place)], n) for place, (name, n) in enumerate(clients)}

    def retraining(self, reseed: int) -> Retraining | None:
        state = self.federation.state
        # A stored retraining still holds the data of a request that was never filed.
        if self.request not in state.requests or reseed not in state.retrainings:
            return None
        stored = state.retrainings[reseed]
        weights = self.federation.checkpoints.load(stored.model)
        return Retraining(weights, stored.round, stored.seconds, stored.notes)

    def keep_retraining(self, reseed: int, retraining: Retraining) -> None:
        if self.dry_run:
            return
        self.federation.record(
            Retrained(
                reseed=reseed,
                round=retraining.round,
                model=self.federation.checkpoints.save(retraining.weights, f"retraining-{reseed}"),
                seconds=retraining.seconds,
                notes=retraining.notes,
            )
        )
        self.federation.settle()


@dataclass(frozen=True)
class ExperimentArchive(FederationArchive):
    """A dry run records nothing, so an experiment keeps retrainings in a folder of its own."""

    folder: Path

    def retraining(self, reseed: int) -> Retraining | None:
        if not (file := self.folder / f"{reseed}.safetensors").exists():
            return None
        with safe_open(file, "numpy") as stored:
            return Retraining(load_file(file), **json.loads(stored.metadata()["progress"]))

    def keep_retraining(self, reseed: int, retraining: Retraining) -> None:
        progress = {key: value for key, value in vars(retraining).items() if key != "weights"}
        content = save(retraining.weights, {"progress": json.dumps(progress)})
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{reseed}.safetensors", content)


def archive_for(federation: Federation, step: Forget) -> FederationArchive:
    if step.keeping:
        return ExperimentArchive(federation, step.request.id, True, step.keeping.retrainings)
    return FederationArchive(federation, step.request.id, step.dry_run)
