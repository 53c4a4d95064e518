"""A convolution over a small map with few multiplications (Lavin and Gray, 2016).

Map and filter are read as polynomials and evaluated at a few points, where a convolution is one
product a point. The whole map is a single tile, so every step is a large matrix product. It
loses too many digits for bfloat16; in float32 the error is below 1e-4.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Floats, Mask


class Winograd:
    """`joins[o, t, i]` says whether, along one side, tap t joins output o to input i."""

    def __init__(self, joins: Mask, stride: int) -> None:
        # Every stride-th tap makes an unstrided convolution of its own.
        phases = np.arange(joins.shape[1]) % stride
        parts = [_factors(joins & (phases == phase)[:, None]) for phase in np.unique(phases)]
        sides = map(np.concatenate, zip(*parts, strict=True))
        self._outputs, self._taps, self._inputs = (
            torch.tensor(np.kron(side, side), dtype=torch.float32) for side in sides
        )

    def __call__(self, pixels: Tensor, weight: Tensor) -> Tensor:
        """Take (images, places, channels) and (filters, taps, channels); return as the first."""
        values = torch.bmm(self._inputs.expand(len(pixels), -1, -1), pixels)
        filters = torch.bmm(self._taps.expand(len(weight), -1, -1), weight)
        products = _Products.apply(values.transpose(0, 1), filters.transpose(0, 1))
        return torch.bmm(self._outputs.T.expand(len(pixels), -1, -1), products.transpose(0, 1))


class _Products(torch.autograd.Function):
    """`values @ filters.mT`. Autograd would give the filters' gradient transposed, and copy it."""

    @staticmethod
    def forward(context: Any, values: Tensor, filters: Tensor) -> Tensor:
        context.save_for_backward(values, filters)
        return torch.bmm(values, filters.mT)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (values, filters), wanted = context.saved_tensors, context.needs_input_grad
        return (
            torch.bmm(gradient, filters) if wanted[0] else None,
            torch.bmm(gradient.mT, values) if wanted[1] else None,
        )


def _factors(joins: Mask) -> list[Floats]:
    """Return A, G and B, a row for each point p: joins[o, t, i] = sum of A[p, o] G[p, t] B[p, i].

    The two shortest axes are evaluated, which takes the fewest points, and the third is solved for.
    """
    used = [np.unique(places) for places in np.nonzero(joins)]
    first, second, third = np.argsort([len(places) for places in used], kind="stable")
    points = len(used[first]) + len(used[second]) - 1
    # Points on a half circle, infinity among them, lose less precision than whole numbers do.
    angles = np.arange(points)[:, None] * np.pi / points
    factors = [np.zeros((points, size)) for size in joins.shape]
    for axis in (first, second):
        powers = np.arange(len(used[axis]))
        powers = powers[::-1] if axis == 2 else powers  # output + tap - input is constant
        factors[axis][:, used[axis]] = np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]
    pairs = np.einsum("pa,pb->abp", factors[first], factors[second]).reshape(-1, points)
    wanted = joins.transpose(first, second, third).reshape(len(pairs), -1)
    factors[third] = np.linalg.lstsq(pairs, wanted.astype(float))[0]
    # Rounding's dust would become denormal numbers, which are slow to multiply.
    return [np.where(np.abs(factor) < 1e-9, 0, factor) for factor in factors]
