"""FedCDP (Wang et al., WWW 2022): prune the channels that speak for a class, then fine-tune.

The forget set plays the class, so that the method can answer every kind of request. Channels are
ranked within their layer: TF is a share of the layer, so one threshold for all would empty the
narrow ones.
"""

from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedunlearn.configuration import Section
from fedunlearn.data.records import Floats, Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.small_maps import SmallMapConv

Norm = nn.BatchNorm2d | nn.GroupNorm


class Settings(Section):
    share: float = Field(0.05, gt=0, lt=1)
    rounds: int = Field(2, ge=0)


def channel_means(model: Classifier, records: Records) -> Floats:
    """Return each channel's pooled ReLU output, averaged over the images, layer after layer."""
    sums: dict[nn.Module, Tensor] = {}

    def add(norm: nn.Module, _: object, output: Tensor) -> None:
        sums[norm] = output.relu().float().mean(dim=(2, 3)).sum(dim=0) + sums.get(norm, 0)

    norms = [norm for _, norm in _layers(model)]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(add))
        model.logits(records)
    return (torch.cat([sums[norm] for norm in norms]) / len(records)).cpu().numpy()


def tf_idf(target: Floats, others: Floats) -> Floats:
    """Score one layer's channels. A channel scores high if it fires for the target alone."""
    classes = np.vstack([target, others])
    tf = target / max(target.sum(), 1e-12)
    idf = np.log(len(classes) / (1 + np.sum(classes >= classes.mean(axis=0), axis=0)))
    scores: Floats = tf * idf
    return scores


@torch.no_grad()
def prune(model: Classifier, target: Floats, others: Floats, share: float) -> None:
    """Zero each layer's top-scoring filters, with their scale and shift."""
    start = 0
    for conv, norm in _layers(model):
        own = slice(start, start := start + len(norm.weight))
        scores = tf_idf(target[own], others[:, own])
        channels = model.tensor(np.argsort(-scores)[: round(share * len(scores))])
        for parameter in (conv.weight, norm.weight, norm.bias):
            parameter[channels] = 0


def _layers(model: Classifier) -> list[tuple[nn.Conv2d | SmallMapConv, Norm]]:
    layers = [
        (conv, norm)
        for conv, norm in pairwise(model.network.modules())
        if isinstance(conv, nn.Conv2d | SmallMapConv) and isinstance(norm, Norm)
    ]
    if not layers:
        raise ValueError("fedcdp needs convolutions that are followed by a normalisation")
    return layers
