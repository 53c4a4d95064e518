"""torchvision's ResNet18, with the 3x3-stem and GroupNorm variants."""

from functools import partial

import torch
from torch import nn
from torchvision.models import resnet18

from fedunlearn.settings import Architecture

GROUPS = 32


def build_resnet18(architecture: Architecture, classes: int, seed: int = 0) -> nn.Module:
    norm = partial(nn.GroupNorm, GROUPS) if architecture.norm == "group" else nn.BatchNorm2d
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network: nn.Module = resnet18(num_classes=classes, norm_layer=norm, zero_init_residual=True)
        if architecture.stem == "3x3":
            stem = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
            nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
            network.conv1, network.maxpool = stem, nn.Identity()
    return network
