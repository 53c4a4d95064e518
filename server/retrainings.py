"""Where a retraining is kept after each round, so that it resumes, and can be used again."""

import json
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.numpy import load_file, save

from fedunlearn.errors import Failure
from fedunlearn.job import Forget
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.events import Retrained
from fedunlearn.store.federation import Federation
from strategies.assignment import Retraining, Retrainings

OPTIMIZER = "optimizer:"
PROGRESS = [
    field.name for field in fields(Retraining) if field.name not in ("weights", "optimizer")
]


def retrainings_for(federation: Federation, step: Forget) -> Retrainings:
    if step.keeping:
        return InFolder(step.keeping.retrainings)
    return InLedger(federation, [request.id for request in step.requests], step.dry_run)


@dataclass(frozen=True)
class InLedger:
    federation: Federation
    requests: Collection[str] = ()
    """A stored retraining is of use only if it never trained on the data of these."""
    dry_run: bool = False

    def find(self, reseed: int) -> Retraining | None:
        state = self.federation.state
        stored = state.retrainings.get(reseed)
        if not (stored and state.covers(stored, self.requests)):
            return None
        try:
            weights = self.federation.checkpoints.load(stored.model)
            optimizer = self.federation.load_optimizer(stored.optimizer)
        except Failure:
            return None
        return Retraining(
            weights, optimizer=optimizer, **{name: getattr(stored, name) for name in PROGRESS}
        )

    def keep(self, reseed: int, retraining: Retraining) -> None:
        if self.dry_run:
            return
        with self.federation.lock():
            model = self.federation.checkpoints.save(retraining.weights, f"retraining-{reseed}")
            optimizer = self.federation.save_optimizer(retraining.optimizer)
            self.federation.record(
                Retrained(reseed=reseed, model=model, optimizer=optimizer, **_progress(retraining))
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
            progress = json.loads(stored.metadata()["progress"])
        weights = load_file(file)
        own = [name for name in weights if name.startswith(OPTIMIZER)]
        optimizer = {name.removeprefix(OPTIMIZER): weights.pop(name) for name in own} or None
        return Retraining(weights, optimizer=optimizer, **{"requests": 0} | progress)

    def keep(self, reseed: int, retraining: Retraining) -> None:
        progress = {key: value for key, value in _progress(retraining).items() if key != "traffic"}
        optimizer = {OPTIMIZER + name: own for name, own in (retraining.optimizer or {}).items()}
        content = save(retraining.weights | optimizer, {"progress": json.dumps(progress)})
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{reseed}.safetensors", content)


def _progress(retraining: Retraining) -> dict[str, Any]:
    return {name: getattr(retraining, name) for name in PROGRESS}
