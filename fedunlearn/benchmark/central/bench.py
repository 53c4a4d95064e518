"""One data set with its two models, on which any number of methods can be tried and scored."""

from functools import cached_property
from pathlib import Path

import numpy as np

from fedunlearn.benchmark.central.fitting import Fitted, Trainer
from fedunlearn.benchmark.central.settings import Central
from fedunlearn.benchmark.central.splits import Splits
from fedunlearn.configuration import Section
from fedunlearn.evidence import attacks
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.federation.evaluation import weighted_f1
from fedunlearn.methods import Method
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.weights_file import checked_start, read_weights
from fedunlearn.progress import Reporter
from fedunlearn.randomness import stream
from fedunlearn.schema import Metrics
from fedunlearn.settings import ModelSpec

MAX_REFERENCE = 2500


class Bench:
    """Making one checks the model and any files of weights. Training waits until it is needed."""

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
    def original(self) -> Fitted:
        if file := self.settings.weights.original:
            return self._trainer.given(file)
        everything = self.splits.retain + self.splits.forget
        # In the data's own order, so that every forget set shares one general model.
        return self._trainer.fitted("general", everything[np.argsort(everything.places)])

    @cached_property
    def retrained(self) -> Fitted:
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
            gone=splits.gone,
            seed=seed,
            augment=self.settings.augment,
        )
        return task.solved_by(method, settings)

    def figures(self, model: Classifier, seconds: float) -> Metrics:
        """Figures on the test split, and under `validation` those to choose settings by.

        A model whose outputs are not finite has none.
        """
        splits = self.splits
        forget, validation, test = seen = [
            observe(model, records) for records in (splits.forget, self._validation, splits.test)
        ]
        if not all(np.isfinite(part.logits).all() for part in seen):
            return {"forgetting_score": None, "f1": None, "seconds": seconds, "diverged": True}
        return self._against(forget, test) | {
            "seconds": seconds,
            "forget_accuracy": float(forget.correct.mean()),
            "validation": self._against(forget, validation),
        }

    def _against(self, forget: Observed, unseen: Observed) -> Metrics:
        remaining = unseen[~unseen.records.having(self.splits.gone)]
        f1 = weighted_f1(remaining.labels, remaining.predictions)
        # The same cuts for every model, so that two scores differ only where the models do.
        rng = stream(self.settings.seed, "forgetting score")
        return {
            "forgetting_score": attacks.forgetting_score(forget, unseen, rng),
            "standard_error": attacks.forgetting_error(forget, unseen),
            "loss_distance": attacks.loss_distance(forget, unseen),
            "f1": float(f1),
        }
