"""The thesis's augmentation for faces (Section 4.2.3), drawn for each image of a whole batch.

The thesis says only "slight" of rotation and translation; here they are 10 degrees and 10%.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedunlearn.data.records import Images
from fedunlearn.models.classifier import Classifier

DEGREES, SHIFT, SCALE, JITTER = 10, 0.1, 0.2, 0.2
LUMINANCE = (0.299, 0.587, 0.114)


def training_inputs(
    model: Classifier, images: Images, rng: np.random.Generator, *, augment: bool
) -> Tensor:
    return augmented(model, images, rng) if augment else model.inputs(images)


def augmented(model: Classifier, images: Images, rng: np.random.Generator) -> Tensor:
    """Like `model.inputs`, after a flip, an affine map and colour jitter."""
    pixels = (model.tensor(images) / 255).expand(-1, -1, -1, 3).permute(0, 3, 1, 2)
    maps = model.tensor(_affine_maps(len(images), rng)).float()
    grid = functional.affine_grid(maps, list(pixels.shape), align_corners=False)
    pixels = functional.grid_sample(pixels, grid, align_corners=False).permute(0, 2, 3, 1)

    factors = rng.uniform(1 - JITTER, 1 + JITTER, (3, len(images), 1, 1, 1))
    brightness, contrast, saturation = model.tensor(factors).float()
    pixels = (pixels * brightness).clamp(0, 1)
    pixels = _grey(pixels).mean(dim=(1, 2), keepdim=True).lerp(pixels, contrast).clamp(0, 1)
    pixels = _grey(pixels).lerp(pixels, saturation).clamp(0, 1)
    return model.arranged(model.normalised(pixels).contiguous())


def _affine_maps(count: int, rng: np.random.Generator) -> np.ndarray:
    """Each leads from a place in the result to its place in the image, both from -1 to 1."""
    turn, shear = np.radians(rng.uniform(-DEGREES, DEGREES, (2, count)))
    scale, flip = rng.uniform(1 - SCALE, 1 + SCALE, count), rng.choice([-1, 1], count)
    across, down = rng.uniform(-2 * SHIFT, 2 * SHIFT, (2, count))
    maps = [
        [flip * np.cos(turn) / scale, -flip * np.sin(turn + shear) / scale, across],
        [np.sin(turn) / scale, np.cos(turn + shear) / scale, down],
    ]
    return np.transpose(maps, (2, 0, 1))


def _grey(pixels: Tensor) -> Tensor:
    return (pixels * torch.tensor(LUMINANCE, device=pixels.device)).sum(dim=-1, keepdim=True)
