"""Where a retraining is kept after each round, so that it resumes, and can be used again."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import load_file, save

from fedunlearn.job import Forget
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.events import Retrained
from fedunlearn.store.federation import Federation
from strategies.assignment import Retraining, Retrainings


def retrainings_for(federation: Federation, step: Forget) -> Retrainings:
    if step.keeping:
        return InFolder(step.keeping.retrainings)
    return InLedger(federation, step.request.id, step.dry_run)


@dataclass(frozen=True)
class InLedger:
    federation: Federation
    request: str
    dry_run: bool

    def find(self, reseed: int) -> Retraining | None:
        state = self.federation.state
        # A stored retraining still holds the data of a request that was never filed.
        if self.request not in state.requests or reseed not in state.retrainings:
            return None
        stored = state.retrainings[reseed]
        weights = self.federation.checkpoints.load(stored.model)
        return Retraining(weights, stored.round, stored.seconds, stored.notes)

    def keep(self, reseed: int, retraining: Retraining) -> None:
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
class InFolder:
    """A dry run records nothing, so an experiment keeps retrainings in a folder of its own."""

    folder: Path

    def find(self, reseed: int) -> Retraining | None:
        if not (file := self.folder / f"{reseed}.safetensors").exists():
            return None
        with safe_open(file, "numpy") as stored:
            return Retraining(load_file(file), **json.loads(stored.metadata()["progress"]))

    def keep(self, reseed: int, retraining: Retraining) -> None:
        progress = {key: value for key, value in vars(retraining).items() if key != "weights"}
        content = save(retraining.weights, {"progress": json.dumps(progress)})
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{reseed}.safetensors", content)
