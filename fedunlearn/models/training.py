"""One client's share of a FedAvg round, and the steps that all training is made of."""

import math

import numpy as np
import torch
from torch.nn import functional

from fedunlearn.data.records import Integers, Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import seeded
from fedunlearn.settings import Training


def batches(count: int, size: int, rng: np.random.Generator) -> list[Integers]:
    """Shuffle rows into batches of nearly equal size, so that none is left with a single row."""
    parts = max(1, min(math.ceil(count / size), count // 2))
    return np.array_split(rng.permutation(count), parts)


def use_batch_statistics(model: Classifier, wanted: bool, records: int) -> None:
    """Set BatchNorm's mode. One record has no statistics on a 1x1 map: it gets the stored ones."""
    model.network.train(wanted and records > 1)


def train_locally(
    model: Classifier,
    records: Records,
    settings: Training,
    *,
    server_round: int,
    rng: np.random.Generator,
    proximal_mu: float = 0.0,
) -> None:
    """Train in place. `proximal_mu` adds FedProx's term, mu / 2 * |w - w_global|^2."""
    parameters = list(model.network.parameters())
    start = [parameter.detach().clone() for parameter in parameters] if proximal_mu else []
    optimizer = torch.optim.SGD(
        parameters,
        lr=settings.lr_at(server_round),
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    use_batch_statistics(model, True, len(records))
    with seeded(rng):
        for _ in range(settings.epochs):
            for rows in batches(len(records), settings.batch_size_for(len(records)), rng):
                logits, labels = model(model.inputs(records[rows].images)), records.labels[rows]
                loss = functional.cross_entropy(logits, model.tensor(labels))
                if proximal_mu:
                    pairs = zip(parameters, start, strict=True)
                    loss = loss + proximal_mu / 2 * sum((w - w0).square().sum() for w, w0 in pairs)
                descend(optimizer, loss)


def divergence(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """KL(target || model), averaged over a batch. `target` holds probabilities."""
    return functional.kl_div(logits.log_softmax(dim=1), target, reduction="batchmean")


def log_odds(logits: torch.Tensor, labels: Integers, banned: torch.Tensor) -> torch.Tensor:
    """Return each label's log-odds against the classes that are not `banned`."""
    own = logits[np.arange(len(labels)), labels]
    return own - logits.masked_fill(banned, -torch.inf).logsumexp(dim=1)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
