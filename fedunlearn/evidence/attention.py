"""Grad-CAM (Selvaraju et al., 2017): where in an image a model finds its answer."""

import torch
from captum.attr import LayerGradCam
from torch import Tensor, nn

from fedunlearn.data.records import Images
from fedunlearn.evidence.findings import Attention
from fedunlearn.models.classifier import Classifier

SMALLEST_MAP = 4


def attention(model: Classifier, images: Images) -> Attention:
    inputs, predictions = model.inputs(images), model.predict(images)
    grad_cam = LayerGradCam(model, _last_stage_with_a_map(model, inputs[:1]))
    maps = grad_cam.attribute(inputs, predictions.tolist(), relu_attributions=True)
    maps = maps.detach().float()[:, 0]
    maps = maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    return Attention(predictions=predictions.tolist(), maps=(100 * maps).round().int().tolist())


@torch.no_grad()
def _last_stage_with_a_map(model: Classifier, inputs: Tensor) -> nn.Module:
    """At 28 px the last stage, which Grad-CAM usually takes, has one pixel."""
    stages: list[nn.Module] = []

    def note(stage: nn.Module, _: object, output: Tensor) -> None:
        if output.ndim == 4 and (output.shape[-1] >= SMALLEST_MAP or not stages):
            stages.append(stage)

    hooks = [stage.register_forward_hook(note) for stage in model.network.children()]
    model(inputs)
    for hook in hooks:
        hook.remove()
    return stages[-1]
