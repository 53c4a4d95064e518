"""Competent and incompetent teachers (Chundawat et al., 2023), the thesis's CIT.

The student follows an untrained network on the forget set, and the original model on a random
share of the retain set. Both teachers are in eval mode.
"""

import numpy as np
from pydantic import Field

from fedunlearn.methods.blocks.distillation import (
    Distillation,
    Distiller,
    adam_steps,
    shuffled_batches,
    teacher_of,
)
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier


class Settings(Distillation):
    share: float = Field(0.3, gt=0, le=1)


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    retain = task.anchors.sample(max(1, round(settings.share * len(task.anchors))), rng)
    competent = teacher_of(task.original, retain, task)
    incompetent = teacher_of(model.untrained(rng), task.forget, task)
    distiller = Distiller(
        model, task, retain, competent, incompetent, settings, adam_steps(model, settings.lr)
    )
    for _ in range(settings.epochs):
        rows = np.arange(len(retain))
        distiller.train(shuffled_batches(len(task.forget), rows, settings.batch_size, rng), rng)
