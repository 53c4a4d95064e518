"""Describes a data set to a person: its counts, its doubtful images, and its images as files."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.errors import BadInput
from fedunlearn.formatting import counted
from fedunlearn.progress import Notice, Reporter

MAX_FLAT_RANGE = 16
"""An image is nearly flat if no channel spans more grey levels than this."""
MAX_LISTED_CLASSES = 30
SHEET_COLUMNS, SHEET_ROWS, TILE, CAPTION = 12, 40, 96, 18
MAX_NAME_BYTES = 200
SOFTWARE = "fedunlearn check"
"""Marks the files that `write_png` may replace."""


def class_counts(dataset: Dataset) -> dict[str, int]:
    counts = np.bincount(dataset.records.labels, minlength=len(dataset.classes))
    return dict(zip(dataset.classes, counts.tolist(), strict=True))


def count_patients(dataset: Dataset) -> int:
    """Count the patients that the data names."""
    return len(set(dataset.patients.tolist()) - {""})


def duplicate_groups(records: Records) -> list[list[int]]:
    """Return the rows of each image that occurs more than once, as the model sees it."""
    rows: dict[bytes, list[int]] = {}
    for piece in records.slices(16):
        for row, image in enumerate(records[piece].images, start=piece.start):
            rows.setdefault(hashlib.sha256(image.tobytes()).digest(), []).append(row)
    return [group for group in rows.values() if len(group) > 1]


def flat_rows(records: Records) -> Integers:
    """Return the rows of images with next to no contrast, which a wrong scale often causes."""
    flat = np.zeros(len(records), bool)
    for piece in records.slices(16):
        channels = np.ascontiguousarray(np.moveaxis(records[piece].images, 3, 1))
        flat[piece] = np.ptp(channels, axis=(2, 3)).max(axis=1) <= MAX_FLAT_RANGE
    return np.flatnonzero(flat)


def announce(dataset: Dataset, report: Reporter) -> None:
    """Tell the user what was read, and what is doubtful about it."""
    report(Notice(text="\n".join(summary_lines(dataset)), is_warning=False))
    for note in dataset.notes:
        report(Notice(text=note))


def summary_lines(dataset: Dataset) -> list[str]:
    """Return the size of a data set, and its classes with their counts. No id is quoted."""
    patients, size = count_patients(dataset), dataset.image_size
    whose = f" of {counted(patients, 'patient')}" if patients else ""
    classes = [f"{name} ({count:,})" for name, count in class_counts(dataset).items()]
    more = len(classes) - MAX_LISTED_CLASSES
    listed = ", ".join(classes[:MAX_LISTED_CLASSES]) + (f" and {more} more" if more > 0 else "")
    lines = [
        f"{counted(len(dataset))}{whose}, at {size} x {size} px.",
        f"{len(classes)} classes: {listed}.",
    ]
    if dataset.bits:
        lines.append(f"16-bit files are scaled with images.bits={dataset.bits}.")
    if dataset.float_range:
        black, white = dataset.float_range
        lines.append(f"Float and signed files are scaled with images.float-range={black},{white}.")
    return lines


def notes_on_images(duplicates: Sequence[Sequence[int]], flat: Integers) -> Iterator[str]:
    if copies := sum(len(group) - 1 for group in duplicates):
        yield f"Found {counted(copies)} identical to another; `fedunlearn check` names them."
    if len(flat):
        yield (
            f"Found {counted(len(flat), 'nearly flat image')}; `fedunlearn check` names them. For "
            "files of more than 8 bits, --set images.window=LOW,HIGH sets black and white."
        )


def contact_sheet(dataset: Dataset, flat: Integers) -> Image.Image:
    """Draw a row of images for each class, taken evenly from it, and a row of the flat ones."""
    labels = dataset.records.labels
    strips = [(name, np.flatnonzero(labels == place)) for place, name in enumerate(dataset.classes)]
    strips = strips[:SHEET_ROWS] + ([("nearly flat", flat)] if len(flat) else [])
    tile = dataset.image_size * max(1, TILE // dataset.image_size)  # whole pixels, unblurred
    sheet = Image.new("RGB", (SHEET_COLUMNS * (tile + 2), len(strips) * (tile + CAPTION)), "white")
    for line, (name, rows) in enumerate(strips):
        top = line * (tile + CAPTION)
        # The font has only Latin letters, so the row's number must be enough to find the class.
        caption = f'Row {line + 1}: "{name}", {counted(len(rows))}'
        ImageDraw.Draw(sheet).text((2, top + 3), caption, fill="black")
        picks = np.linspace(0, len(rows) - 1, min(len(rows), SHEET_COLUMNS)).astype(int)
        for column, pixels in enumerate(dataset.records[rows[picks]].images):
            image = _as_image(pixels).resize((tile, tile), Image.Resampling.NEAREST)
            sheet.paste(image, (column * (tile + 2), top + CAPTION))
    return sheet


def save_images(dataset: Dataset, folder: Path) -> None:
    """Write each image as `folder/ID.png`. A slash in an id makes a subfolder."""
    files = [folder / name for name in file_names(dataset.ids.tolist())]
    parents = {file.parent for file in files}
    for parent in parents:
        if not parent.resolve().is_relative_to(folder.resolve()):
            raise BadInput(f"{parent} is a link that leads out of {folder}; give a new folder.")
    for file in files:
        check_replaceable(file)
    for parent in parents:
        for level in reversed([parent, *parent.parents]):
            level.mkdir(mode=0o700, exist_ok=True)
    for piece in dataset.records.slices(16):
        for file, pixels in zip(files[piece], dataset.records[piece].images, strict=True):
            write_png(file, _as_image(pixels))


def file_names(ids: Sequence[str]) -> Iterator[str]:
    """Yield a relative path for each id. No two collide, even where letter case is ignored."""
    taken = set()
    for row, name in enumerate(ids):
        *folders, stem = map(_safe_part, name.split("/"))
        # A folder must not have the name of another id's file.
        path = "/".join([*(re.sub(r"(?i)\.(?=png$)", "%2E", part) for part in folders), stem])
        if path.casefold() in taken:
            path += f"%-{row}"
        taken.add(path.casefold())
        yield f"{path}.png"


def _safe_part(part: str) -> str:
    safe = re.sub(r"[%\\\x00-\x1f]|^\.", lambda sign: f"%{ord(sign[0]):02X}", part) or "%"
    if len(encoded := os.fsencode(safe)) > MAX_NAME_BYTES:
        return f"{safe[:40]}%-{hashlib.sha256(encoded).hexdigest()[:16]}"
    return safe


def check_replaceable(file: Path) -> None:
    """Refuse to overwrite anything but an image that `write_png` made."""
    if not os.path.lexists(file):
        return
    try:
        with Image.open(file, formats=["PNG"]) as image:
            is_ours = image.info.get("Software") == SOFTWARE
    except OSError:
        is_ours = False
    if not is_ours:
        raise BadInput(f"{file} exists, and `check` did not write it; choose another place.")


def write_png(file: Path, image: Image.Image) -> None:
    """Write an image that only its owner can read."""
    (info := PngImagePlugin.PngInfo()).add_text("Software", SOFTWARE)
    image.save(content := io.BytesIO(), "PNG", pnginfo=info)
    file.unlink(missing_ok=True)
    file.touch(0o600, exist_ok=False)
    file.write_bytes(content.getvalue())


def _as_image(pixels: Images) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
