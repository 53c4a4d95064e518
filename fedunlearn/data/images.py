"""Decodes image files, in parallel, to square RGB pixels from 0 to 255."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedunlearn.data.cache import scratch
from fedunlearn.data.dicom import HEAD_BYTES, is_dicom, read_dicom
from fedunlearn.data.pixels import Extent, NoImage, Pixels, Refused, Scale, check_size
from fedunlearn.data.records import Images
from fedunlearn.errors import one_line
from fedunlearn.formatting import counted
from fedunlearn.progress import Progress, Reporter
from fedunlearn.settings import ImageFiles, Range, Source

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2"),
    *(".pgm", ".ppm", ".dcm", ".dicom", ".ima"),
}
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SMALLEST_SIZE, LARGEST_DEFAULT_SIZE = 8, 64
FILES_A_TASK = 64
PROGRESS_STEPS = 20
File = Path | Image.Image
"""An image on disk, or one that a Python caller has opened."""

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each odd tag
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)


@dataclass
class Decoded:
    """A row of `images` for each file, and what went wrong, by row."""

    images: Images
    scale: Scale
    failures: dict[int, str] = field(default_factory=dict)
    not_images: set[int] = field(default_factory=set)
    """The failures that are sound files of another kind."""
    extents: dict[int, Extent] = field(default_factory=dict)
    """Of the images whose greys depend on `scale`."""
    ct_windows: set[Range] = field(default_factory=set)
    clipped: int = 0

    def decode(self, row: int, file: File, settings: ImageFiles) -> None:
        size = self.images.shape[1]
        try:
            content = _read(file, size, settings) if isinstance(file, Path) else _upright(file)
            image, extent = _scaled(content, self.scale, settings)
            self.images[row] = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
            if isinstance(content, Pixels) and content.ct_window:
                self.ct_windows.add(content.ct_window)
            if extent:
                self.extents[row] = extent
        # Decoders raise nearly every kind of error for a damaged file.
        except Exception as error:
            self.failures[row] = _why(file, error)
            if isinstance(error, NoImage):
                self.not_images.add(row)

    def check_scale(self, files: Sequence[File | None]) -> None:
        """Fail the images that the scale does not hold, and count those that it clips."""
        for row, extent in self.extents.items():
            try:
                self.scale.check(extent)
                black, white = self.scale.range_for(extent)
                self.clipped += extent.low < black or extent.high > white
            except Refused as error:
                self.failures[row] = _why(files[row], error)
        self.failures = dict(sorted(self.failures.items()))

    @property
    def notes(self) -> list[str]:
        return list(notes_on_greys(self.clipped, self.ct_windows))


def notes_on_greys(clipped: int, ct_windows: Collection[Range]) -> Iterator[str]:
    if clipped:
        yield f"Clipped {counted(clipped)} to images.float-range."
    if len(ct_windows) > 1:
        yield (
            f"The CT files are shown in {len(ct_windows)} different windows, so one tissue has "
            "several greys. --set images.window=LOW,HIGH gives all one, in Hounsfield units."
        )


def decode_all(
    paths: Sequence[Path | None], source: Source, *, near: Path, report: Reporter | None = None
) -> Decoded:
    """Decode every file into a scratch file on the disk of `near`, on a scale fitted to them."""
    settings = source.images

    def decode(row: int) -> None:
        if path := paths[row]:
            decoded.decode(row, path, settings)

    with warnings.catch_warnings(action="ignore"):
        usual_size, guess = _sample(paths, settings)
        size = source.image_size or usual_size
        decoded = Decoded(scratch((len(paths), size, size, 3), near), guess)
        _in_parallel("Decoding images", decode, range(len(paths)), report)
        extents = decoded.extents
        decoded.scale = scale = Scale.fit(extents.values(), settings)
        stale = [row for row, e in extents.items() if scale.range_for(e) != guess.range_for(e)]
        _in_parallel("Rescaling images", decode, stale, report)
    decoded.check_scale(paths)
    return decoded


def decode_batch(files: Sequence[File], size: int, settings: ImageFiles) -> Decoded:
    """Decode into memory, on the settings' scale. None is fitted, so no image affects another."""
    images = np.zeros((len(files), size, size, 3), np.uint8)
    decoded = Decoded(images, Scale(settings.bits, settings.float_range))
    with warnings.catch_warnings(action="ignore"):
        _in_parallel("", lambda row: decoded.decode(row, files[row], settings), range(len(files)))
    decoded.check_scale(files)
    return decoded


def is_image(path: Path) -> bool:
    """Tell by a file's name, or else by its content."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        if is_dicom(head := _head(path)) or head.startswith(TIFF_SIGNATURES):
            return True
        Image.open(path, formats=FORMATS).close()
    except (UnidentifiedImageError, ValueError):  # a text that starts with "P1" looks like PPM
        return False
    except (OSError, Image.DecompressionBombError):
        pass  # decoding it will name the cause
    return True


def _in_parallel(
    task: str, work: Callable[[int], None], rows: Sequence[int], report: Reporter | None = None
) -> None:
    import joblib

    def run(start: int) -> int:
        for row in (batch := rows[start : start + FILES_A_TASK]):
            work(row)
        return start + len(batch)

    reported, total = 0, len(rows)
    if report and rows:
        report(Progress(task=task, done=0, total=total))
    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        for done in pool.map(run, range(0, total, FILES_A_TASK)):
            if report and (done == total or done - reported >= total / PROGRESS_STEPS):
                report(Progress(task=task, done=(reported := done), total=total))


def _sample(paths: Sequence[Path | None], settings: ImageFiles) -> tuple[int, Scale]:
    """Return the usual size of a few images, and their scale, which most often fits the rest."""
    sides, extents = [], []
    for path in filter(None, paths[:: max(1, len(paths) // 15)]):
        with suppress(Exception):
            image, extent = _scaled(_read(path, LARGEST_DEFAULT_SIZE, settings), Scale(), settings)
            sides.append(max(image.size))
            extents += [extent] if extent else []
    size = int(np.clip(np.median(sides or [0]), SMALLEST_SIZE, LARGEST_DEFAULT_SIZE))
    return size, Scale.fit(extents, settings)


def _read(path: Path, size: int, settings: ImageFiles) -> Image.Image | Pixels:
    head = _head(path)
    if is_dicom(head):
        return read_dicom(path, settings)
    if head.startswith(TIFF_SIGNATURES):
        return _read_tiff(path, size, settings.most_pixels)
    return _read_with_pillow(path, size, settings.most_pixels)


def _scaled(
    content: Image.Image | Pixels, scale: Scale, settings: ImageFiles
) -> tuple[Image.Image, Extent | None]:
    """Return an upright RGB image, and its extent if it depends on the data set's scale."""
    if isinstance(content, Image.Image):
        return content, None
    if limits := content.range or settings.window:
        return content.to_image(*limits), None
    extent = content.extent()
    return content.to_image(*scale.range_for(extent)), extent


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _read_with_pillow(path: Path, size: int, limit: int, page: int = 0) -> Image.Image | Pixels:
    try:
        file = Image.open(path, formats=FORMATS)
    except UnidentifiedImageError:
        raise Refused("is no PNG, JPEG, TIFF or DICOM image") from None
    with file:
        file.seek(page)
        check_size(*file.size, limit)
        # A camera's JPEG may hold a second picture, which is only a preview.
        if file.format in ("PNG", "WEBP", "GIF") and getattr(file, "is_animated", False):
            raise Refused("has several frames; a record is one image")
        if file.format == "PNG" and str(file.tile[0].args).endswith(";16B") and file.mode != "I;16":
            import imagecodecs  # Pillow would keep only the high byte of each colour

            values = imagecodecs.png_decode(path.read_bytes())
            orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
            return _with_channels(values, has_alpha=values.shape[2] != 3, orientation=orientation)
        file.draft(None, (4 * size, 4 * size))  # a large JPEG is decoded at a fraction of its size
        return _upright(file)


def _upright(image: Image.Image) -> Image.Image | Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return Pixels(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def _read_tiff(path: Path, size: int, limit: int) -> Image.Image | Pixels:
    """Read the one page that is no thumbnail. Pillow reads it only if it has 8 bits or fewer."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        if not (full := [page for page in pages if not (page.is_reduced or page.is_mask)] or pages):
            raise Refused("is a TIFF file without a page; is it truncated?")
        if len(full) > 1 or (page := full[0]).imagedepth > 1:
            raise Refused("has several pages; a record is one image")
        check_size(page.imagewidth, page.imagelength, limit)
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        is_deep = page.dtype not in (np.uint8, np.bool_)
        if not (is_deep and (is_grey or page.photometric == PHOTOMETRIC.RGB)):
            return _read_with_pillow(path, size, limit, pages.index(page))
        has_alpha = page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,)
        if is_grey and page.samplesperpixel - has_alpha not in (1, 3):
            raise Refused(f"has {page.samplesperpixel} channels; an image is grey or RGB")
        values = page.asarray()
        return _with_channels(
            np.moveaxis(values, page.axes.index("S"), 2) if "S" in page.axes else values[..., None],
            has_alpha=has_alpha,
            orientation=int(page.tags.valueof("Orientation", 1)),
            inverted=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        )


def _with_channels(
    values: NDArray[Any], *, has_alpha: bool, orientation: int, inverted: bool = False
) -> Pixels:
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return Pixels(
        values[..., :3] if values.shape[2] >= 3 else values[..., 0],
        inverted=inverted,
        opacity=(values[..., -1] / opaque).clip(0, 1) if has_alpha else None,
        orientation=orientation,
    )


def _why(file: File | None, error: Exception) -> str:
    name = file.name if isinstance(file, Path) else "the image"
    if isinstance(error, FileNotFoundError):
        return f"the image {file} is missing"
    if isinstance(error, Image.DecompressionBombError):
        return f"{name} has far more pixels than the limit, images.most-pixels"
    if isinstance(error, Refused):
        return f"{name} {error}"
    return f"{name} cannot be read ({one_line(error)})"
