"""A strided convolution over a small map as one product. A CPU's own is slow at its gradients."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedunlearn.data.records import Mask


class Patches:
    """`joins[o, t, i]` says whether, along one side, tap t joins output o to input i."""

    def __init__(self, joins: Mask) -> None:
        places = joins.shape[2] ** 2
        pairs = np.einsum("oti,puj->optuij", joins, joins).reshape(-1, places)
        # A tap that meets padding reads a place of zeros, after the last one.
        self._places = torch.tensor(np.where(pairs.any(axis=1), pairs.argmax(axis=1), places))

    def __call__(self, pixels: Tensor, weight: Tensor) -> Tensor:
        """Take (images, places, channels) and (filters, taps, channels); return as the first."""
        patches = functional.pad(pixels, (0, 0, 0, 1)).index_select(1, self._places)
        return functional.linear(
            patches.view(len(pixels), -1, weight[0].numel()), weight.flatten(1)
        )
