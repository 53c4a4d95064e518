"""Reads a single-frame DICOM file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.refusal import Refused, check_size


def read_dicom(path: Path, limit: int) -> NDArray[Any]:
    """Return the pixels as a viewer shows them. Nothing else of the file is kept."""
    import pydicom
    from pydicom.pixels import processing

    if not pydicom.misc.is_dicom(path):
        raise Refused("is no PNG, JPEG, TIFF or DICOM image")
    scan = pydicom.dcmread(path, defer_size="64 KB")
    check_size(scan.Columns, scan.Rows, limit)
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise Refused(f"has {scan.NumberOfFrames} frames; only single-frame DICOM is supported")
    values: NDArray[Any] = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return processing.apply_color_lut(values, scan)[..., :3]
    if scan.get("WindowWidth") and scan.get("WindowCenter") is not None and values.ndim == 2:
        centre, width = (float(np.ravel(scan[k].value)[0]) for k in ("WindowCenter", "WindowWidth"))
        values = (processing.apply_modality_lut(values, scan) - centre + 0.5) / max(
            width - 1, 1
        ) + 0.5
        values = values.clip(0, 1)
    if scan.PhotometricInterpretation != "MONOCHROME1":
        return values
    return (1 if values.dtype.kind == "f" else 2**scan.BitsStored - 1) - values.astype(
        values.dtype if values.dtype.kind != "i" else np.int32
    )
