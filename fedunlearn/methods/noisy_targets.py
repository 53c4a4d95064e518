"""Maverick's f(x + delta): what the original model makes of an image under Gaussian noise."""

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Records, one_hot
from fedunlearn.evidence.observation import Observed, features_and_logits
from fedunlearn.models.classifier import Classifier

SIGMAS = (0.5, 0.25, 0.1, 0.05)


def calibrate_sigma(model: Classifier, anchors: Observed, rng: np.random.Generator) -> float:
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
    """Sigma is in units of the inputs' own spread, whatever their scale."""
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


def banned_labels(model: Classifier, batch: Records, gone: list[int]) -> Tensor:
    banned = one_hot(batch.labels, model.classes)
    banned[:, gone] = True
    if banned.all(axis=1).any():
        raise ValueError("no other class remains to give these records")
    return model.tensor(banned)
