"""Draws each forget image beside its nearest retained ones, as the thesis's appendix does."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fedunlearn.benchmark.central.splits import Splits
from fedunlearn.data.records import Images
from fedunlearn.evidence.outputs import compute_outputs
from fedunlearn.methods.blocks.similarity import nearest
from fedunlearn.models.classifier import Classifier

NEIGHBOURS = 5
COLUMNS, ROWS = 3, 20
SIDE, GAP, CAPTION = 64, 4, 14
GROUP = (NEIGHBOURS + 1) * (SIDE + GAP) + 6 * GAP
HEADING = (
    "Each forget image (framed, with its place in splits.json), "
    "then its nearest retained images, with their cosines."
)


def draw_neighbours(model: Classifier, splits: Splits, folder: Path) -> None:
    forget, retain = (
        compute_outputs(model, part).features for part in (splits.forget, splits.retain)
    )
    rows, cosines = nearest(model.tensor(forget), model.tensor(retain), NEIGHBOURS)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, first in enumerate(range(0, len(rows), COLUMNS * ROWS), start=1):
        shown = range(first, min(first + COLUMNS * ROWS, len(rows)))
        height = 2 * CAPTION + -(-len(shown) // COLUMNS) * (SIDE + CAPTION + GAP)
        page = Image.new("RGB", (COLUMNS * GROUP, height), "white")
        ImageDraw.Draw(page).text((2 * GAP, GAP), HEADING, "black")
        for place, record in enumerate(shown):
            images = (splits.forget[record : record + 1] + splits.retain[rows[record]]).images
            captions = [f"no. {record + 1}", *(f"{cosine:.3f}" for cosine in cosines[record])]
            left = 2 * GAP + place % COLUMNS * GROUP
            _draw_group(
                page,
                images,
                captions,
                left,
                2 * CAPTION + place // COLUMNS * (SIDE + CAPTION + GAP),
            )
        page.save(folder / f"page-{number:03}.png", compress_level=1)


def _draw_group(
    page: Image.Image, images: Images, captions: list[str], left: int, top: int
) -> None:
    pen = ImageDraw.Draw(page)
    pen.rectangle((left - 3, top - 3, left + SIDE + 2, top + SIDE + 2), "darkorange")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
        x = left + place * (SIDE + GAP) + bool(place) * GAP
        colour = Image.fromarray(np.broadcast_to(image, (*image.shape[:2], 3)))
        page.paste(colour.resize((SIDE, SIDE), Image.Resampling.BICUBIC), (x, top))
        pen.text((x, top + SIDE + 2), caption, "black")
