"""Reads a single-frame DICOM file through pydicom's pipeline (DICOM PS3.3, section C.11).

The order is the modality LUT, then the VOI LUT or the window, and inversion last. The scale never
depends on other files, so one tissue is one grey at every site. No tag is kept.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.pixels import NoImage, Pixels, Refused, check_size
from fedunlearn.settings import ImageFiles, Range

if TYPE_CHECKING:
    from pydicom import Dataset

HEAD_BYTES = 132
CT_RANGE = (-1024.0, 3071.0)
"""In Hounsfield units: what a 12-bit scanner can store."""
IMAGING_MODALITIES = ("CR", "CT", "DX", "MG", "MR", "NM", "OP", "PT", "US", "XA")
PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def is_dicom(head: bytes) -> bool:
    """Tell by a file's first bytes. Its preamble may be a TIFF header, or be missing."""
    starts_with_tag = re.match(rb"[\x02\x08]\0[\0-\x1f]\0", head) is not None
    return head[128:HEAD_BYTES] == b"DICM" or starts_with_tag


def read_dicom(path: Path, settings: ImageFiles) -> Pixels:
    """Return the pixels with the range in which a viewer shows them."""
    import pydicom
    from pydicom.pixels import processing

    scan = pydicom.dcmread(path, defer_size="64 KB", force=True)
    values = _stored_values(scan, settings.most_pixels)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = processing.apply_color_lut(values, scan)[..., :3]
        bits = min(scan.RedPaletteColorLookupTableDescriptor[2], 8 * colours.itemsize)
        return Pixels(colours, (0, 2**bits - 1))
    if values.ndim == 3:
        return Pixels(values, _stored_range(scan))

    _lift_functional_groups(scan)
    is_ct = scan.get("Modality") == "CT" or scan.get("RescaleType") == "HU"
    is_deep = scan.get("BitsStored", scan.BitsAllocated) > 8
    units = processing.apply_modality_lut(values, scan)
    limits: Range | None
    window = None
    if settings.window and is_deep:
        shown, limits = units, settings.window
    elif looked_up := _apply_voi_lut(units, scan):
        shown, limits = looked_up
    elif window := _stated_window(scan):
        shown, limits = _apply_window(units, window, scan.get("VOILUTFunction")), (0, 1)
    elif is_ct and is_deep:
        shown, limits, window = units, CT_RANGE, CT_RANGE
    else:
        shown, limits = units, _modality_range(scan)
    if is_ct and limits and isinstance(padding := scan.get("PixelPaddingValue"), int):
        # Each maker fills the corners outside the field of view with a value of its own.
        shown = np.where(values == padding, limits[0], shown)
    # MONOCHROME1 files often state INVERSE too, and mean one inversion.
    inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    inverted |= scan.get("PresentationLUTShape") == "INVERSE"
    return Pixels(shown.astype(np.float32), limits, inverted, ct_window=window if is_ct else None)


def _stored_values(scan: Dataset, limit: int) -> NDArray[Any]:
    from pydicom import uid
    from pydicom.pixels.decoders.base import get_decoder

    if not any(name in scan for name in PIXEL_ELEMENTS):
        kind = scan.get("SOPClassUID") or scan.file_meta.get("MediaStorageSOPClassUID")
        is_scan = "Rows" in scan or scan.get("Modality") in (None, *IMAGING_MODALITIES)
        if not kind or ("Image" in kind.name and is_scan):
            raise Refused("is a DICOM file that holds no image; is it truncated?")
        raise NoImage("is a DICOM file that holds no image")
    check_size(scan.Columns, scan.Rows, limit)
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise Refused(f"has {scan.NumberOfFrames} frames; only single-frame DICOM is supported")
    if not scan.file_meta.get("TransferSyntaxUID"):
        is_implicit, _ = scan.original_encoding
        found = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        scan.file_meta.TransferSyntaxUID = found
    try:
        return scan.pixel_array
    except RuntimeError:
        syntax = scan.file_meta.TransferSyntaxUID
        if not any("pylibjpeg" in lack for lack in get_decoder(syntax).missing_dependencies):
            raise
        raise Refused(
            f"is compressed as {syntax.name}, and no installed decoder reads it; "
            "install the extra fedunlearn[dicom]"
        ) from None


def _lift_functional_groups(scan: Dataset) -> None:
    """Put an enhanced file's rescale and window where pydicom looks, and drop empty ones."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (scan.get(groups) or [])[:1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(macro) or [])[:1]:
                    scan.update(item)
    slope, intercept = scan.get("RescaleSlope"), scan.get("RescaleIntercept")
    if "RescaleSlope" in scan or "RescaleIntercept" in scan:
        scan.RescaleSlope, scan.RescaleIntercept = slope or 1, intercept or 0


def _apply_voi_lut(units: NDArray[Any], scan: Dataset) -> tuple[NDArray[Any], Range] | None:
    from pydicom.pixels import processing

    table = (scan.get("VOILUTSequence") or [None])[0]
    if table is None or None in (table.get("LUTDescriptor"), table.get("LUTData")):
        return None
    entries, first, bits = table.LUTDescriptor
    # pydicom keeps a table's indices in the type of its entries, where 8 bits would overflow.
    table.LUTDescriptor = [entries, first, 16]
    indices = units.round().clip(first, first + (entries or 2**16) - 1).astype(np.int64)
    return processing.apply_voi(indices, scan), (0, 2**bits - 1)


def _stated_window(scan: Dataset) -> Range | None:
    """Return the ends of the file's first window."""
    if None in (stated := [scan.get("WindowCenter"), scan.get("WindowWidth")]):
        return None
    centre, width = (float(np.ravel(value)[0]) for value in stated)
    return (centre - width / 2, centre + width / 2) if width > 0 else None


def _apply_window(units: NDArray[Any], window: Range, function: str | None) -> NDArray[Any]:
    """Return values from 0 to 1."""
    from pydicom import Dataset
    from pydicom.pixels import processing

    # pydicom's output spans the stored bits. With one bit and no rescale, that is 0 to 1.
    tags, (low, high) = Dataset(), window
    tags.PhotometricInterpretation = "MONOCHROME2"
    tags.BitsStored, tags.PixelRepresentation = 1, 0
    tags.WindowCenter, tags.WindowWidth = (low + high) / 2, high - low
    function = function or "LINEAR"
    tags.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and high - low < 1 else function
    return processing.apply_windowing(units, tags)


def _stored_range(scan: Dataset) -> Range:
    low = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
    return low, low + 2**scan.BitsStored - 1


def _modality_range(scan: Dataset) -> Range | None:
    """Return all that the modality LUT can give. Float pixels have no such range."""
    from pydicom.pixels import processing

    if tables := scan.get("ModalityLUTSequence"):
        return 0, 2 ** tables[0].LUTDescriptor[2] - 1
    if "PixelData" not in scan:
        return None
    ends = processing.apply_modality_lut(np.array(_stored_range(scan)), scan)
    return float(ends.min()), float(ends.max())
