"""One client's share of a FedAvg round, and the steps that all training is made of."""

import math

import numpy as np
import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedunlearn.data.records import Images, Integers, Records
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
) -> float:
    """Train in place, and return the mean loss.

    `prior` is logit adjustment (Menon et al., 2021) with the client's own class counts, so that no
    client pulls the model toward its commonest class. `proximal_mu` adds FedProx's term.
    """
    parameters, lr = list(model.network.parameters()), settings.lr_at(server_round)
    start = [parameter.detach().clone() for parameter in parameters] if proximal_mu else []
    decay = settings.weight_decay
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(parameters, lr, weight_decay=decay, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, lr, settings.momentum, 0, decay, fused=True)
    use_batch_statistics(model, True, len(records))
    if 0 <= settings.freeze_norm_after < server_round:
        for norm in (
            module for module in model.network.modules() if isinstance(module, _BatchNorm)
        ):
            norm.eval()
    counts = np.bincount(records.labels, minlength=model.classes) + 1
    offsets, losses = model.tensor(settings.prior * np.log(counts / counts.sum())).float(), []
    with seeded(rng):
        for _ in range(settings.epochs):
            for rows in batches(len(records), settings.batch_size_for(len(records)), rng):
                logits = model(
                    model.inputs(flipped_and_shifted(records[rows].images, settings, rng))
                )
                loss = functional.cross_entropy(
                    logits + offsets, model.tensor(records.labels[rows])
                )
                losses.append(loss.detach())
                if proximal_mu:
                    pairs = zip(parameters, start, strict=True)
                    loss = loss + proximal_mu / 2 * sum((w - w0).square().sum() for w, w0 in pairs)
                descend(optimizer, loss, clip=settings.clip)
    return float(torch.stack(losses).mean())


def flipped_and_shifted(images: Images, settings: Training, rng: np.random.Generator) -> Images:
    """Flip and move each image at random, as far as the settings allow. Edges are repeated."""
    if settings.flips == "none" and not settings.shift:
        return images
    count, places = len(images), []
    flips = settings.flips == "both", settings.flips != "none"
    for size, may_flip in zip(images.shape[1:3], flips, strict=True):
        moved = np.arange(size) + rng.integers(-settings.shift, settings.shift + 1, (count, 1))
        is_flipped = may_flip & (rng.random((count, 1)) < 0.5)
        places.append(np.where(is_flipped, moved[:, ::-1], moved).clip(0, size - 1))
    rows, columns = places[0][:, :, None], places[1][:, None, :]
    return np.asarray(images[np.arange(count)[:, None, None], rows, columns])


def divergence(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """KL(target || model), averaged over a batch. `target` holds probabilities."""
    return functional.kl_div(logits.log_softmax(dim=1), target, reduction="batchmean")


def log_odds(logits: torch.Tensor, labels: Integers, banned: torch.Tensor) -> torch.Tensor:
    """Return each label's log-odds against the classes that are not `banned`."""
    own = logits[np.arange(len(labels)), labels]
    return own - logits.masked_fill(banned, -torch.inf).logsumexp(dim=1)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor, *, clip: float = 0) -> None:
    torch.autograd.backward(loss)
    if clip:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
