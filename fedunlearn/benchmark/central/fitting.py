"""Trains the general and the gold model, or finds them in a cache, or takes the user's."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn import functional

from fedunlearn.benchmark.central.settings import Central
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.models.augmentation import training_inputs
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, seeded
from fedunlearn.models.training import batches, descend
from fedunlearn.models.weights import Weights, is_finite
from fedunlearn.models.weights_file import read_weights, write_model
from fedunlearn.progress import Progress, Reporter
from fedunlearn.randomness import stream
from fedunlearn.schema import digest_of
from fedunlearn.settings import ModelSpec
from fedunlearn.store.checkpoints import fingerprint


@dataclass(frozen=True)
class Fitted:
    model: Classifier
    seconds: float
    """What its training took; 0 for the user's own weights."""
    file: Path


@dataclass(frozen=True)
class Trainer:
    settings: Central
    model_spec: ModelSpec
    classes: list[str]
    start: Weights | None
    cache: Path
    report: Reporter

    @property
    def hardware(self) -> Hardware:
        return Hardware.choose(self.settings.runtime)

    def given(self, file: str) -> Fitted:
        return Fitted(self._load(Path(file)), 0.0, Path(file))

    def fitted(self, name: str, records: Records) -> Fitted:
        """The cache knows a model by its records, and by all that decides its training."""
        recipe = [
            records.digest(),
            self.model_spec.model_dump(),
            self.settings.training.model_dump() | {"augment": self.settings.augment},
            self.start and fingerprint(self.start),
            vars(self.hardware),
        ]
        file = self.cache / f"{name}-{digest_of(recipe)}.safetensors"
        if not file.exists():
            model, started = (
                Classifier.build(self.model_spec, self.hardware, self.start),
                time.perf_counter(),
            )
            self._fit(model, records, f"Training the {name} model")
            if not is_finite(model.weights()):
                raise Failure(f"Training the {name} model diverged; lower training.lr.")
            self.cache.mkdir(parents=True, exist_ok=True)
            seconds = time.perf_counter() - started
            write_model(file, model, self.model_spec, self.classes, seconds=seconds)
        with safe_open(file, "numpy") as archive:
            return Fitted(self._load(file), float(archive.metadata()["seconds"]), file)

    def _load(self, file: Path) -> Classifier:
        return Classifier.build(self.model_spec, self.hardware, read_weights(file, self.model_spec))

    def _fit(self, model: Classifier, records: Records, task: str) -> None:
        plan, rng = self.settings.training, stream(self.settings.seed, "central training")
        epochs = [batches(len(records), plan.batch_size, rng) for _ in range(plan.epochs)]
        steps = sum(map(len, epochs))
        optimizer = torch.optim.SGD(
            model.network.train().parameters(),
            plan.lr,
            plan.momentum,
            weight_decay=plan.weight_decay,
            fused=True,
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: (
                min((step + 1) / plan.warmup, (steps - step) / (1 - plan.warmup), steps) / steps
            ),
        )
        with seeded(rng):
            for done, epoch in enumerate(epochs):
                self.report(Progress(task=task, done=done, total=plan.epochs))
                for batch in (records[rows] for rows in epoch):
                    x = training_inputs(model, batch.images, rng, augment=self.settings.augment)
                    descend(
                        optimizer, functional.cross_entropy(model(x), model.tensor(batch.labels))
                    )
                    schedule.step()
        self.report(Progress(task=task, done=plan.epochs, total=plan.epochs))
