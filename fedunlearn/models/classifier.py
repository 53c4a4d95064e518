"""A network together with the way that it takes pixels and the hardware that it runs on."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.data.records import Images, Integers
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.resnet import build_resnet18
from fedunlearn.models.small_maps import fold_small_maps
from fedunlearn.settings import Blueprint
from fedunlearn.weights import Weights

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
PIXELS_A_BATCH = 256 * 28 * 28


class Classifier:
    def __init__(self, network: nn.Module, hardware: Hardware) -> None:
        self.network = network.to(hardware.device).eval()
        self.hardware = hardware
        self._mean = torch.tensor(MEAN, device=hardware.device)
        self._std = torch.tensor(STD, device=hardware.device)

    @classmethod
    def build(cls, blueprint: Blueprint, hardware: Hardware) -> Self:
        """Make a freshly initialised model; the blueprint's seed decides its weights."""
        network = build_resnet18(blueprint.architecture, blueprint.classes, blueprint.seed)
        fold_small_maps(network, blueprint.image_size)
        return cls(network, hardware)

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def weights(self) -> Weights:
        state = self.network.state_dict()
        return {name: tensor.cpu().numpy().copy() for name, tensor in state.items()}

    def load(self, weights: Weights) -> Self:
        self.network.load_state_dict({name: torch.tensor(a) for name, a in weights.items()})
        return self

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.hardware.device)

    def inputs(self, images: Images | Tensor) -> Tensor:
        """Normalise 0..255 pixels into a channels-last batch. Grey becomes three channels."""
        pixels = images if isinstance(images, Tensor) else self.tensor(images)
        return ((pixels / 255 - self._mean) / self._std).permute(0, 3, 1, 2)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return logits in float32, whatever precision they were computed in."""
        with torch.autocast(self.hardware.device, torch.bfloat16, self.hardware.bfloat16):
            logits: Tensor = self.network(inputs)
        return logits.float()

    @staticmethod
    def slices(images: Images) -> list[slice]:
        """Cut any number of images into batches of a size that suits the caches."""
        step = max(8, PIXELS_A_BATCH // images.shape[1] ** 2)
        return [slice(start, start + step) for start in range(0, len(images), step)]

    @torch.no_grad()
    def logits(self, images: Images) -> Tensor:
        self.network.eval()
        return torch.cat([self(self.inputs(images[rows])) for rows in self.slices(images)])

    def predict(self, images: Images) -> Integers:
        return self.logits(images).argmax(dim=1).cpu().numpy()
