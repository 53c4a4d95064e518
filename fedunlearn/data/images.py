"""Decodes image files, in parallel, to square RGB pixels from 0 to 255."""

import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedunlearn.data.cache import scratch
from fedunlearn.data.dicom import read_dicom
from fedunlearn.data.records import Images
from fedunlearn.data.refusal import Refused, check_size
from fedunlearn.errors import one_line
from fedunlearn.settings import Source

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom", ".ima"}
SMALLEST_SIZE, LARGEST_DEFAULT_SIZE = 8, 64
WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
FILES_A_TASK = 64


def decode_all(
    paths: Sequence[Path | None], source: Source, *, near: Path
) -> tuple[Images, dict[int, str], int | None]:
    """Return the images, why some rows have none, and the bits in use if any had more than 8."""
    limit = source.images.most_pixels
    failures: dict[int, str] = {}
    peaks: dict[int, int] = {}

    def decode(rows: Iterable[int], white: int) -> None:
        for row in rows:
            if path := paths[row]:
                try:
                    image, peak = _read(path, size, white, limit)
                    images[row] = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
                    peaks.update({row: peak} if peak else {})
                # Decoders raise nearly every kind of error for a damaged file.
                except Exception as error:
                    failures[row] = _why(path, error)

    def in_parallel(rows: Sequence[int], white: int) -> None:
        tasks = (rows[start : start + FILES_A_TASK] for start in range(0, len(rows), FILES_A_TASK))
        with ThreadPoolExecutor(_cores()) as pool:
            list(pool.map(lambda task: decode(task, white), tasks))

    with warnings.catch_warnings(action="ignore"):
        size = source.image_size or _usual_size(paths, limit)
        images = scratch((len(paths), size, size, 3), near)
        given = 2**source.images.bits - 1 if source.images.bits else None
        in_parallel(range(len(paths)), given or WHITES[-1])
        # Scanners put 10 to 14 bits into 16-bit files. The whole set shares one scale, so that a
        # dark image stays dark.
        white = given or next(white for white in WHITES if white >= max(peaks.values(), default=0))
        if white != (given or WHITES[-1]):
            in_parallel(list(peaks), white)
    return images, dict(sorted(failures.items())), white.bit_length() if peaks else None


def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def _usual_size(paths: Sequence[Path | None], limit: int) -> int:
    sides = []
    for path in filter(None, paths[:: max(1, len(paths) // 15)]):
        with suppress(Exception):
            sides.append(max(_read(path, LARGEST_DEFAULT_SIZE, WHITES[-1], limit)[0].size))
    return int(np.clip(np.median(sides or [0]), SMALLEST_SIZE, LARGEST_DEFAULT_SIZE))


def _read(path: Path, size: int, white: int, limit: int) -> tuple[Image.Image, int]:
    """Return an upright RGB image, and its highest value if it was scaled by `white`."""
    try:
        file = Image.open(path, formats=FORMATS)
    except UnidentifiedImageError:
        return _from_numbers(read_dicom(path, limit), white)
    with file:
        check_size(*file.size, limit)
        if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise Refused("has several pages; a record is one image")
        file.draft(None, (4 * size, 4 * size))  # a large JPEG is decoded at a fraction of its size
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        return _from_numbers(np.asarray(image), white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB"), 0


def _from_numbers(values: NDArray[Any], white: int) -> tuple[Image.Image, int]:
    """Scale to 8 bits. Values that fit no known scale are stretched over their own range."""
    if not np.isfinite(values).all():
        raise Refused("has pixels that are not finite")
    low, high, peak = float(values.min()), float(values.max()), 0
    if values.dtype == np.uint8:
        low, high = 0, 255
    elif values.dtype.kind == "f" and low >= 0 and high <= 1:
        low, high = 0, 1
    elif values.dtype.kind != "f" and low >= 0 and high <= WHITES[-1]:
        if high > white:
            raise Refused(f"has values up to {high:.0f}, but images.bits is {white.bit_length()}")
        low, high, peak = 0, white, int(high)
    pixels = (values.astype(np.float32) - low) * (255 / max(high - low, 1e-12))
    return Image.fromarray(pixels.round().astype(np.uint8)).convert("RGB"), peak


def _why(path: Path, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return f"the image {path} is missing"
    if isinstance(error, Image.DecompressionBombError):
        return f"{path.name} has far more pixels than the limit, images.most-pixels"
    if isinstance(error, Refused):
        return f"{path.name} {error}"
    return f"{path.name} cannot be read ({one_line(error)})"
