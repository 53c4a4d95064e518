"""Images as they come."""

import numpy as np
import pydicom
import pytest
from PIL import Image

from fedunlearn.data.images import decode_all
from fedunlearn.settings import Source

RAMP = np.tile(np.arange(16, dtype=np.uint8) * 17, (16, 1))


def decoded(*paths, **settings):
    return decode_all(paths, Source(image_size=16, **settings), near=paths[0].parent)[:2]


def dicom(path, pixels, photometric="MONOCHROME2", bits=12, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(pixels, photometric, bits)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)


def rotated(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif, quality=100)


def wide(bits):
    return (RAMP * ((2**bits - 1) / 255)).round().astype(np.uint16)


SAVERS = {
    "grey.png": lambda path: Image.fromarray(RAMP).save(path),
    "COLOUR.JPG": lambda path: Image.fromarray(RAMP).convert("RGB").save(path, quality=100),
    "cmyk.jpg": lambda path: Image.fromarray(RAMP).convert("CMYK").save(path, quality=100),
    "palette.png": lambda path: Image.fromarray(RAMP).convert("RGB").quantize().save(path),
    "alpha.png": lambda path: Image.fromarray(RAMP).convert("RGBA").save(path),
    "16-bit.png": lambda path: Image.fromarray(wide(16)).save(path),
    "12-bit.tiff": lambda path: Image.fromarray(wide(12)).save(path),
    "float.tif": lambda path: Image.fromarray(RAMP / np.float32(255)).save(path),
    "large.png": lambda path: Image.fromarray(RAMP.repeat(5, 0).repeat(3, 1)).save(path),
    "rotated.jpeg": rotated,
    "scan.dcm": lambda path: dicom(path, wide(12)),
    "inverted.DCM": lambda path: dicom(path, 4095 - wide(12), "MONOCHROME1"),
    "windowed": lambda path: dicom(
        path, RAMP + np.uint16(1000), WindowCenter=1128, WindowWidth=256
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_one_picture_decodes_alike_however_it_was_saved(name, tmp_path):
    SAVERS[name](tmp_path / name)
    images, failures = decoded(tmp_path / name)
    assert not failures
    assert np.abs(images[0].astype(int) - RAMP[..., None]).max() <= 3


def test_a_dark_16_bit_image_stays_dark_beside_a_bright_one(tmp_path):
    for name, pixels in {"bright.png": wide(12), "dark.png": wide(12) // 8}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    images, _ = decoded(tmp_path / "bright.png", tmp_path / "dark.png")
    assert images.max(axis=(1, 2, 3)).tolist() == [255, 32]


def test_each_image_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "text.png").write_text("no image")
    Image.fromarray(RAMP).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-20])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    dicom(tmp_path / "film.dcm", np.stack([wide(12)] * 2))
    causes = {"text.png": "is no PNG", "cut.jpg": "cannot be read", "huge.png": "64,000,000"}
    causes |= {"film.dcm": "2 frames", "absent.png": "is missing"}
    _, failures = decoded(*(tmp_path / name for name in causes))
    for row, (name, cause) in enumerate(causes.items()):
        assert name in failures[row]
        assert cause in failures[row]


def test_a_given_scale_holds_and_a_brighter_image_is_not_clipped(tmp_path):
    for bits in (10, 14):
        Image.fromarray(wide(bits)).save(tmp_path / f"{bits}.png")
    images, failures = decoded(tmp_path / "10.png", tmp_path / "14.png", images={"bits": 12})
    assert (images[0].max(), "images.bits is 12" in failures[1]) == (64, True)
