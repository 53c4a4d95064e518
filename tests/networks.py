"""A user's own small network, named as `tests.networks:small`. It keeps tests quick."""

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
