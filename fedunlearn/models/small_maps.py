"""Convolutions over maps so small that they are better done as matrix products.

At 28 px, ResNet18's last two stages see 2x2 and 1x1 maps. Most taps of the last stage only ever
meet padding, so they are dropped: 4.2M of 11.2M parameters remain, and the outputs are the same.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedunlearn.data.records import Mask
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.patches import Patches
from fedunlearn.models.winograd import Winograd

LARGEST_SIDE = 8
FEWEST_CHANNELS = 32
Product = Winograd | Patches


class SmallMapConv(nn.Module):
    """A square convolution: by the given product, or else every output sees the whole input.

    The weight is held channels-last as a plain contiguous tensor, which the fused optimizer updates
    without copying. The state dict shows it in a convolution's usual order.
    """

    taps: Tensor

    def __init__(self, conv: nn.Conv2d, joins: Mask, product: Product | None) -> None:
        super().__init__()
        self.side = len(joins)
        used = np.flatnonzero(joins.any(axis=(0, 2)))
        self.live = slice(int(used[0]), int(used[-1]) + 1)
        self.full_shape = conv.weight.shape
        live = conv.weight.detach()[:, :, self.live, self.live]
        self.weight = nn.Parameter(live.permute(0, 2, 3, 1).contiguous())
        self.product = product
        if product:
            return
        taps = torch.tensor(joins[:, self.live].argmax(axis=1))
        pairs = taps[:, None, :, None] * live.shape[-1] + taps[None, :, None, :]
        self.register_buffer("taps", pairs.flatten(), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        weight = self.weight.to(maps.dtype).flatten(1, 2)
        pixels = maps.permute(0, 2, 3, 1).flatten(1, 2)
        if self.product:
            result = self.product(pixels, weight)
            return result.view(len(maps), self.side, self.side, -1).permute(0, 3, 1, 2)
        if self.side > 1:
            weight = weight.index_select(1, self.taps)
        result = functional.linear(pixels.flatten(1), weight.view(-1, pixels.shape[1:].numel()))
        result = result.view(len(maps), -1, self.side, self.side)
        return result.contiguous(memory_format=torch.channels_last)

    def reset_parameters(self) -> None:
        bound = self.full_shape[1:].numel() ** -0.5  # as `nn.Conv2d` does
        nn.init.uniform_(self.weight, -bound, bound)

    def full_weight(self) -> Tensor:
        """Return the weight of the convolution that this replaced, with zeros at dead taps."""
        weight = torch.zeros(self.full_shape)
        weight[:, :, self.live, self.live] = self.weight.detach().permute(0, 3, 1, 2)
        return weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.detach().permute(0, 3, 1, 2)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any) -> None:
        self.weight.detach().copy_(state_dict[f"{prefix}weight"].permute(0, 2, 3, 1))


def fold_small_maps(network: nn.Module, image_size: int, hardware: Hardware) -> None:
    """Replace, in place, each convolution that is a `SmallMapConv` at this image size.

    The hardware changes neither the state dict nor its meaning.
    """
    sides: dict[nn.Module, tuple[int, int]] = {}

    def note(conv: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        sides[conv] = inputs[0].shape[-1], output.shape[-1]

    convs = {name: m for name, m in network.named_modules() if isinstance(m, nn.Conv2d)}
    hooks = [conv.register_forward_hook(note) for conv in convs.values()]
    with torch.no_grad():
        network.eval()(torch.zeros(1, 3, image_size, image_size))
    for hook in hooks:
        hook.remove()

    for name, conv in convs.items():
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        if conv not in sides or not _is_plain(conv):
            continue
        side_in, side_out = sides[conv]
        starts = np.arange(side_out) * conv.stride[0] - int(conv.padding[0])
        joins = np.add.outer(starts, range(conv.kernel_size[0]))[..., None] == range(side_in)
        product = _product(conv, joins, hardware)
        if product or joins.any(axis=1).all():
            network.set_submodule(name, SmallMapConv(conv, joins, product))


def _product(conv: nn.Conv2d, joins: Mask, hardware: Hardware) -> Product | None:
    _, kernel, side = joins.shape
    small = side <= LARGEST_SIDE and conv.in_channels >= FEWEST_CHANNELS
    if hardware.kind != "cpu" or not small or not joins.any(axis=(0, 2)).all():
        return None
    if kernel == 3 and not hardware.bfloat16:
        return Winograd(joins, conv.stride[0])
    return Patches(joins) if conv.stride[0] > 1 else None


def _is_plain(conv: nn.Conv2d) -> bool:
    square = all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
    return square and conv.bias is None and conv.groups == 1 and conv.dilation == (1, 1)


def unfolded_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that the network would have without `fold_small_maps`."""
    weights = dict(network.state_dict())
    for name, module in network.named_modules():
        if isinstance(module, SmallMapConv):
            weights[f"{name}.weight"] = module.full_weight()
    return {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
