"""Pixel values as a file stores them, and the one scale that turns a data set's into 8 bits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fedunlearn.settings import ImageFiles, Range

USUAL_BITS = (8, 10, 12, 14, 16)
MAX_UINT16 = 2**16 - 1
SCALE_SETTINGS = {"bits", "float_range", "window"}
"""The fields of `ImageFiles` that decide an image's greys, and so belong to a trained model."""


class Refused(Exception):
    """A file that could be read, but must not be used. The text follows the file's name."""


class NoImage(Refused):
    """A sound file of another kind, such as a DICOM report."""


def check_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Refused(f"has {width} x {height} pixels; the limit, images.most-pixels, is {limit:,}")


@dataclass(frozen=True)
class Extent:
    """The lowest and highest value of an image whose file states no scale."""

    kind: Literal["uint16", "integer", "float"]
    low: float
    high: float

    @property
    def needs_float_range(self) -> bool:
        return self.kind == "float" or self.low < 0 or self.high > MAX_UINT16


@dataclass(frozen=True)
class Pixels:
    """Grey or RGB values that are not scaled yet."""

    values: NDArray[Any]
    range: Range | None = None
    """The values that are black and white, if the file says so."""
    inverted: bool = False
    opacity: NDArray[Any] | None = None
    orientation: int = 1
    """As in EXIF."""
    ct_window: Range | None = None
    """The Hounsfield units that are black and white, if this is CT in a window."""

    def extent(self) -> Extent:
        low, high, dtype = float(self.values.min()), float(self.values.max()), self.values.dtype
        if dtype.kind == "f":
            return Extent("float", low, high)
        return Extent("uint16" if np.can_cast(dtype, np.uint16) else "integer", low, high)

    def to_image(self, black: float, white: float) -> Image.Image:
        """Return an upright RGB image. Values outside the range are clipped."""
        if not np.isfinite(self.values).all():
            raise Refused("has pixels that are not finite")
        values = self.values.astype(np.promote_types(self.values.dtype, np.float32))
        above_black = white - values if self.inverted else values - black
        grey = (above_black.astype(np.float32) * (255 / (white - black))).clip(0, 255)
        if self.opacity is not None:
            grey *= self.opacity if grey.ndim == 2 else self.opacity[..., None]
        image = Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return ImageOps.exif_transpose(image)


@dataclass(frozen=True)
class Scale:
    """One scale for all files that state none, so that a dark image stays dark."""

    bits: int | None = None
    float_range: Range | None = None
    """If there is one, signed and 32-bit integers take it too, and not `bits`."""

    @classmethod
    def fit(cls, extents: Collection[Extent], given: ImageFiles) -> Self:
        """Return the scale that holds all of these images, where the settings give none."""
        as_floats = given.float_range or any(e.needs_float_range for e in extents)
        wide = ("float", "integer") if as_floats else ("float",)
        bits, float_range = None, None
        if peaks := [e.high for e in extents if e.kind not in wide]:
            # Scanners and cameras put 10 to 14 bits into 16-bit files.
            bits = given.bits or next(bits for bits in USUAL_BITS if 2**bits > max(peaks))
        if floats := [e for e in extents if e.kind in wide]:
            low, high = min(0.0, *(e.low for e in floats)), max(1.0, *(e.high for e in floats))
            float_range = given.float_range or (low, high)
        return cls(bits, float_range)

    def takes_float_range(self, extent: Extent) -> bool:
        return extent.kind == "float" or (extent.kind == "integer" and bool(self.float_range))

    def check(self, extent: Extent) -> None:
        """Refuse an image that this scale has no greys for. A float range may be exceeded."""
        if extent.needs_float_range and not self.float_range:
            raise Refused("has values of no known scale; give --set images.float-range=LOW,HIGH")
        if self.takes_float_range(extent):
            return
        if not self.bits:
            raise Refused("has more than 8 bits, and no known scale; give --set images.bits=N")
        if extent.high >= 2**self.bits:
            raise Refused(f"has values up to {extent.high:.0f}, but images.bits is {self.bits}")

    def range_for(self, extent: Extent) -> Range:
        if self.takes_float_range(extent):
            return self.float_range or (0, 1)
        return 0, 2 ** (self.bits or USUAL_BITS[-1]) - 1
