"""Trains a data set's original and retrained models, and scores methods against the two."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch.nn import functional

from fedunlearn.benchmark.central.settings import Central
from fedunlearn.benchmark.central.splits import Splits
from fedunlearn.configuration import Section
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.evidence import attacks
from fedunlearn.evidence.metrics import classification_metrics, with_result_keys
from fedunlearn.evidence.outputs import Outputs, compute_outputs
from fedunlearn.files import write_atomically
from fedunlearn.methods import Method
from fedunlearn.methods.task import Task
from fedunlearn.models.augmentation import training_inputs
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, seeded
from fedunlearn.models.training import batches, descend
from fedunlearn.models.weights import Weights, is_finite
from fedunlearn.models.weights_file import checked_start, read_weights, serialize_model
from fedunlearn.progress import Progress, Reporter
from fedunlearn.randomness import stream
from fedunlearn.schema import Metrics, digest_of
from fedunlearn.settings import ModelSpec
from fedunlearn.store.checkpoints import fingerprint

MAX_REFERENCE = 2500


@dataclass(frozen=True)
class TrainedModel:
    model: Classifier
    seconds: float
    """What its training took; 0 for the user's own weights."""
    file: Path


@dataclass(frozen=True)
class Trainer:
    """Trains a model, or loads it from the cache or from the user's file."""

    settings: Central
    model_spec: ModelSpec
    classes: list[str]
    start: Weights | None
    cache: Path
    report: Reporter

    @property
    def hardware(self) -> Hardware:
        return Hardware.choose(self.settings.runtime)

    def given(self, file: str) -> TrainedModel:
        return TrainedModel(self._load(Path(file)), 0.0, Path(file))

    def fitted(self, name: str, records: Records) -> TrainedModel:
        """Return a model trained on the records, cached by them and by all training settings."""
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
            write_atomically(
                file, serialize_model(model, self.model_spec, self.classes, seconds=seconds)
            )
        with safe_open(file, "numpy") as archive:
            return TrainedModel(self._load(file), float(archive.metadata()["seconds"]), file)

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


class CentralBenchmark:
    """Applies and scores methods on one data set. Its two models are trained on first use."""

    def __init__(self, splits: Splits, settings: Central, cache: Path, report: Reporter) -> None:
        self.splits = splits
        self.settings = settings
        size = splits.forget.image_shape[0]
        self.model_spec = ModelSpec.of(settings.model, splits.classes, size, settings.seed)
        # A method may fit itself to its reference records, so they cannot also score it.
        held = splits.validation.sample(len(splits.validation), stream(settings.seed, "reference"))
        cut = min(MAX_REFERENCE, len(held) // 2)
        self._reference, self._validation = held[:cut], held[cut:]
        start = checked_start(self.model_spec, settings.model.weights)
        for given in filter(None, dict(settings.weights).values()):
            read_weights(Path(given), self.model_spec)
        self._trainer = Trainer(settings, self.model_spec, splits.classes, start, cache, report)

    @cached_property
    def original(self) -> TrainedModel:
        if file := self.settings.weights.original:
            return self._trainer.given(file)
        everything = self.splits.retain + self.splits.forget
        # In the data's own order, so that every forget set shares one general model.
        return self._trainer.fitted("general", everything[np.argsort(everything.places)])

    @cached_property
    def retrained(self) -> TrainedModel:
        if file := self.settings.weights.retrained:
            return self._trainer.given(file)
        return self._trainer.fitted("gold", self.splits.retain)

    def unlearn(self, method: Method, settings: Section) -> tuple[Classifier, float]:
        """Return the unlearned model, and the seconds of all that the method did."""
        original, splits, seed = self.original.model, self.splits, self.settings.seed
        task = Task(
            original,
            forget=splits.forget,
            retain=splits.retain,
            reference=self._reference,
            absent_classes=splits.absent_classes,
            seed=seed,
            augment=self.settings.augment,
        )
        return task.solved_by(method, settings)

    def figures(self, model: Classifier, seconds: float) -> Metrics:
        """Score a model on the test split, and under `validation` on the validation split.

        A model whose outputs are not finite gets no scores.
        """
        splits = self.splits
        forget, validation, test = seen = [
            compute_outputs(model, records)
            for records in (splits.forget, self._validation, splits.test)
        ]
        if not all(np.isfinite(part.logits).all() for part in seen):
            return {"forgetting_score": None, "f1": None, "seconds": seconds, "diverged": True}
        return self._against(forget, test) | {
            "seconds": seconds,
            "forget_accuracy": float(forget.correct.mean()),
            "validation": self._against(forget, validation),
        }

    def _against(self, forget: Outputs, unseen: Outputs) -> Metrics:
        metrics = classification_metrics(
            unseen.labels, unseen.probabilities, self.splits.absent_classes
        )
        # The same cuts for every model, so that two scores differ only where the models do.
        rng = stream(self.settings.seed, "forgetting score")
        return {
            "forgetting_score": attacks.forgetting_score(forget, unseen, rng),
            "standard_error": attacks.forgetting_error(forget, unseen),
            "loss_distance": attacks.loss_distance(forget, unseen),
        } | with_result_keys(metrics.scalars)
