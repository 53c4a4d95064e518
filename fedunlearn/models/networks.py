"""Builds the network that the `model` settings name."""

from functools import partial
from typing import Any

from torch import nn
from torchvision import models

from fedunlearn.configuration import find_factory
from fedunlearn.errors import BadInput, one_line, unknown
from fedunlearn.settings import Architecture, ModelSpec

GROUPS = 32
RESNETS = ("resnet", "resnext", "wide_resnet")


def build_network(model_spec: ModelSpec) -> nn.Module:
    """Build the network, with weights from torch's random state. Nothing is downloaded."""
    architecture, name = model_spec.architecture, model_spec.architecture.name
    if name.startswith(RESNETS) and name in models.list_models(models):
        return _resnet(architecture, model_spec.classes)
    if architecture != Architecture(name=name):
        raise BadInput(f"model.stem and model.norm are for torchvision's ResNets, not for {name}.")
    if not architecture.is_factory and name not in models.list_models(models):
        raise unknown("model", name, models.list_models(models))
    factory = find_factory(name) if architecture.is_factory else None
    try:
        if factory:
            network = factory(num_classes=model_spec.classes)
        else:
            network = models.get_model(name, num_classes=model_spec.classes, **_options(model_spec))
    except Exception as error:  # the user's own code, or torchvision's assertions
        raise BadInput(f"Cannot build the model {name}: {one_line(error)}.") from None
    if not isinstance(network, nn.Module):
        raise BadInput(f"{name} must return a torch.nn.Module, not {type(network).__name__}.")
    return network


def _resnet(architecture: Architecture, classes: int) -> nn.Module:
    norm = partial(nn.GroupNorm, GROUPS) if architecture.norm == "group" else nn.BatchNorm2d
    network: nn.Module = models.get_model(
        architecture.name, num_classes=classes, norm_layer=norm, zero_init_residual=True
    )
    if architecture.stem == "3x3":
        stem = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        network.conv1, network.maxpool = stem, nn.Identity()
    return network


def _options(model_spec: ModelSpec) -> dict[str, Any]:
    name, size = model_spec.architecture.name, model_spec.image_size
    if name in ("googlenet", "inception_v3"):
        return {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        return {"image_size": size}
    return {"input_size": (size, size)} if name.startswith("maxvit") else {}
