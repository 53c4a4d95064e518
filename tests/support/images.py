"""Makes image files of awkward kinds."""

import numpy as np
import pydicom

RAMP = np.tile(np.arange(16, dtype=np.uint8) * 17, (16, 1))


def dicom(path, pixels, photometric="MONOCHROME2", bits=12, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(pixels, photometric, bits)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)


def wide(bits):
    return (RAMP * ((2**bits - 1) / 255)).round().astype(np.uint16)
