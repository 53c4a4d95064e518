"""A user's own small network, named as `tests.support.networks:small`. It keeps tests quick."""

import os
import time
from pathlib import Path

import torch
from torch import nn


def small(num_classes):
    def stage(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()
        )

    stages = stage(3, 16), stage(16, 32), stage(32, 64), stage(64, 64)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))


def no_module(num_classes):
    return num_classes


class Faulty(nn.Sequential):
    """Hangs, or learns NaN, while its machine has a file that says so."""

    def forward(self, images):
        home = Path(os.environ.get("MACHINE", "/nowhere"))
        while (home / "hang").exists():
            (home / "hanging").touch()
            time.sleep(0.1)
        logits = super().forward(images)
        return logits * torch.nan if (home / "nan").exists() else logits


def faulty(num_classes):
    return Faulty(*small(num_classes))
