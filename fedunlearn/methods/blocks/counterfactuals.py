"""Makes Maverick's targets: a counterfactual of each image, and f(x + delta) on it.

A counterfactual is what the model should see in the place of a record whose label must go.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Integers, Records, one_hot
from fedunlearn.evidence.outputs import Outputs, features_and_logits
from fedunlearn.evidence.triggers import Trigger
from fedunlearn.models.classifier import Classifier

NEIGHBOURS = 8
MAX_TRIED = 128
MIN_TRANSFER = 0.5
SIGMAS = (0.5, 0.25, 0.1, 0.05)


@dataclass(frozen=True)
class Counterfactuals:
    images: Records
    triggers: dict[int, Trigger]
    """The triggers that could be removed from their records, by their labels."""

    def paired(
        self, batch: Records, rows: Integers, clean: Records, rng: np.random.Generator
    ) -> tuple[Records, Records]:
        """Return a batch and its counterfactuals, then clean images with and without triggers."""
        targets = self.images[rows]
        for label, trigger in self.triggers.items():
            clean = clean.sample(len(batch) // len(self.triggers) or 1, rng)
            batch += replace(trigger.apply(clean), labels=np.full(len(clean), label))
            targets += clean
        return batch, targets


def make_counterfactuals(
    model: Classifier,
    records: Outputs,
    clean: Outputs,
    absent_classes: list[int],
    rng: np.random.Generator,
) -> Counterfactuals:
    """Give each record its image without the trigger, or else a similar clean image."""
    images, triggers = (
        np.array(clean.records[_neighbours(records, clean, absent_classes, rng)].images),
        {},
    )
    for label in sorted(set(records.records.classes) - set(absent_classes)):
        group = records.records[records.labels == label]
        trigger = Trigger.between(group, clean.records)
        predictions = model.predict(trigger.apply(clean.records.sample(MAX_TRIED, rng)))
        if np.mean(predictions == label) > MIN_TRANSFER:
            images[records.labels == label] = trigger.remove(group).images
            triggers[label] = trigger
    return Counterfactuals(records.records.with_images(images), triggers)


def _neighbours(
    records: Outputs, clean: Outputs, absent_classes: list[int], rng: np.random.Generator
) -> Integers:
    """Draw among the nearest clean images that get the record's second answer, if any do."""
    logits = records.logits.copy()
    logits[np.arange(len(records)), records.labels] = logits[:, absent_classes] = -np.inf
    distances = torch.cdist(torch.tensor(records.features), torch.tensor(clean.features)).numpy()
    distances += distances.max() * (logits.argmax(axis=1)[:, None] != clean.predictions)
    ranks = rng.integers(min(NEIGHBOURS, len(clean)), size=len(records))
    rows: Integers = distances.argsort(axis=1)[np.arange(len(records)), ranks]
    return rows


def calibrate_sigma(model: Classifier, anchors: Outputs, rng: np.random.Generator) -> float:
    """Find the most noise, in the paper's range, that leaves what an image shows recognisable."""
    sample = anchors[rng.permutation(len(anchors))[:64]]
    x = model.inputs(sample.records.images)
    for sigma in SIGMAS:
        with torch.no_grad():
            noisy = model(_perturbed(model, x, sigma, rng)).argmax(dim=1).cpu().numpy()
        if np.mean(noisy == sample.predictions) >= 0.75:
            break
    return sigma


def _perturbed(model: Classifier, x: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    """Add Gaussian noise. Sigma is in units of the inputs' own spread, whatever their scale."""
    return x + sigma * x.std() * model.tensor(rng.standard_normal(tuple(x.shape), np.float32))


@torch.no_grad()
def noisy_targets(
    model: Classifier,
    records: Records,
    banned: Tensor,
    sigma: float,
    draws: int,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Return the records' features, and their mean softmax with and without noise."""
    x = model.inputs(records.images)
    noisy = [_perturbed(model, x, sigma, rng) for _ in range(draws)]
    features, logits = features_and_logits(model, torch.cat([x, *noisy]))
    answers = logits.view(-1, *banned.shape).masked_fill(banned, -torch.inf).softmax(dim=2)
    return features[: len(x)], answers.mean(dim=0)


def banned_labels(model: Classifier, batch: Records, absent_classes: list[int]) -> Tensor:
    banned = one_hot(batch.labels, model.classes)
    banned[:, absent_classes] = True
    if banned.all(axis=1).any():
        raise ValueError("no other class remains to give these records")
    return model.tensor(banned)
