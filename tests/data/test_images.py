"""Images as they come."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.pixels import processing

from fedunlearn.data.images import decode_all
from fedunlearn.settings import Source
from tests.support.images import RAMP, dicom, wide


def decoded(*paths, **settings):
    result = decode_all(paths, Source(image_size=16, **settings), near=paths[0].parent)
    return result.images, result.failures


def rotated(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(path, exif=exif, quality=100)


def colour(grey):
    return np.dstack([grey] * 3)


def item(**tags):
    (dataset := pydicom.Dataset()).update(tags)
    return [dataset]


def lut(first, bits, entries):
    (table,) = item()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW", np.round(entries).astype("<u2").tobytes())
    return [table]


def without_preamble(path, implicit):
    dicom(path, wide(12))
    scan = pydicom.Dataset(pydicom.dcmread(path))
    scan.save_as(path, implicit_vr=implicit, little_endian=True)


def with_tiff_preamble(path):
    """The preamble describes a black TIFF image, which must not be what is read."""
    dicom(path, wide(12))
    Image.new("L", (1, 1)).save(other := path.with_suffix(".tif"))
    path.write_bytes(other.read_bytes()[:128].ljust(128, b"\0") + path.read_bytes()[128:])


def with_thumbnail(path, order):
    with tifffile.TiffWriter(path) as file:
        for pixels, kind in [(RAMP, 0), (RAMP[::4, ::4], 1)][::order]:
            file.write(pixels, subfiletype=kind)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def png(pixels):
    return lambda path: path.write_bytes(imagecodecs.png_encode(pixels))


WINDOW = {"WindowCenter": 128, "WindowWidth": 256}
OPAQUE = np.full_like(RAMP, 65535, np.uint16)
SAVERS = {
    "48-bit.png": png(colour(wide(16))),
    "12-bit-colour.png": png(colour(wide(12))),
    "12-bit-alpha.png": png(np.dstack([wide(12), OPAQUE])),
    "fading.png": png(np.dstack([colour(OPAQUE), wide(16)])),
    "48-bit.tif": tiff(colour(wide(12)), photometric="rgb", compression="lzw"),
    "planar.tif": tiff(np.stack([wide(12)] * 3), photometric="rgb", planarconfig="separate"),
    "big-endian.tif": tiff(wide(16), byteorder=">"),
    "float64.tif": tiff(RAMP / 255),
    "float16.tif": tiff(RAMP.astype(np.float16)),
    "signed.tif": tiff(RAMP.astype(np.int16) * 8 - 1000),
    "white-is-zero-8.tif": tiff(255 - RAMP, photometric="miniswhite"),
    "white-is-zero-12.tif": tiff(4095 - wide(12), photometric="miniswhite"),
    "white-is-zero-float.tif": tiff(1 - RAMP / 255, photometric="miniswhite"),
    "rotated.tif": tiff(np.rot90(wide(16)), extratags=[(274, "H", 1, 6)]),
    "thumbnail-last.tif": lambda path: with_thumbnail(path, 1),
    "thumbnail-first.tif": lambda path: with_thumbnail(path, -1),
    "implicit.dcm": lambda path: without_preamble(path, True),
    "explicit.dcm": lambda path: without_preamble(path, False),
    "also-tiff.dcm": with_tiff_preamble,
    "colour.dcm": lambda path: dicom(path, colour(wide(12)), "RGB"),
    "signed.dcm": lambda path: dicom(path, wide(12).astype(np.int16) - 2048),
    "no-width.dcm": lambda path: dicom(path, wide(12), WindowCenter=0, WindowWidth=0),
    "inverted-window.dcm": lambda path: dicom(
        path, np.uint16(255) - RAMP, "MONOCHROME1", PresentationLUTShape="INVERSE", **WINDOW
    ),
    "negative-slope.dcm": lambda path: dicom(
        path, np.uint16(1000) - RAMP, RescaleSlope=-1, RescaleIntercept=1000, **WINDOW
    ),
    "modality-lut.dcm": lambda path: dicom(
        path, RAMP + np.uint16(9), ModalityLUTSequence=lut(9, 16, np.arange(256)), **WINDOW
    ),
    "voi-lut.dcm": lambda path: dicom(
        path, RAMP + np.uint16(900), VOILUTSequence=lut(900, 16, np.arange(256) * 257), **WINDOW
    ),
    "long-voi-lut.dcm": lambda path: dicom(
        path, wide(12), VOILUTSequence=lut(0, 8, np.linspace(0, 255, 4096))
    ),
    "enhanced.dcm": lambda path: dicom(
        path,
        RAMP + np.uint16(1000),
        SharedFunctionalGroupsSequence=item(
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1000),
            FrameVOILUTSequence=item(**WINDOW),
        ),
    ),
    "grey.gif": lambda path: Image.fromarray(RAMP).save(path),
    "grey.jp2": lambda path: Image.fromarray(RAMP).save(path),
    "12-bit.pgm": lambda path: path.write_bytes(
        b"P5 16 16 4095 " + wide(12).astype(">u2").tobytes()
    ),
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


def brightest(*paths, **settings):
    images, failures = decoded(*paths, **settings)
    assert not failures
    return images.max(axis=(1, 2, 3)).tolist()


def test_each_dicom_file_has_the_scale_of_its_own_stored_bits(tmp_path):
    for bits in (12, 15):
        dicom(tmp_path / f"{bits}.dcm", wide(bits), bits=bits)
    assert brightest(*tmp_path.iterdir(), images={"bits": 10}) == [255, 255]


def test_a_sigmoid_window_is_not_taken_for_a_linear_one(tmp_path):
    dicom(tmp_path / "a.dcm", RAMP.astype(np.uint16), VOILUTFunction="SIGMOID", **WINDOW)
    expected = 255 / (1 + np.exp(-4 * (RAMP - 128.0) / 256))
    assert np.abs(decoded(tmp_path / "a.dcm")[0][0, ..., 0] - expected).max() <= 1


@pytest.mark.parametrize(("images", "grey"), [({}, 65), ({"window": "-1000,1040"}, 128)])
def test_one_ct_slice_is_the_same_however_a_scanner_stored_it(images, grey, tmp_path):
    units = RAMP.astype(np.int16) * 8 - 1000
    units[0, :2] = -1024, 20
    padded = (units + 1024).astype(np.uint16)
    shifted = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    dicom(tmp_path / "unsigned", padded, **shifted)
    dicom(tmp_path / "signed", units, bits=16, Modality="CT")
    padded[0, 0] = 63536
    dicom(tmp_path / "padded", padded, bits=16, PixelPaddingValue=63536, **shifted)
    first, *others = decoded(*tmp_path.iterdir(), images=images)[0]
    assert first[0, 1, 0] == pytest.approx(grey, abs=1)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("widths", "images", "is_noted"),
    [((400, 400), {}, False), ((400, 1500), {}, True), ((400, 1500), {"window": "0,80"}, False)],
)
def test_ct_files_in_different_windows_are_pointed_out(widths, images, is_noted, tmp_path):
    for name, width in zip("ab", widths, strict=True):
        dicom(tmp_path / name, wide(12), Modality="CT", WindowCenter=40, WindowWidth=width)
    notes = decode_all([*tmp_path.iterdir()], Source(images=images), near=tmp_path).notes
    assert any("2 different windows" in note for note in notes) == is_noted


@pytest.mark.parametrize("name", ["loop.gif", "loop.png"])
def test_an_animation_is_not_taken_for_its_first_frame(name, tmp_path):
    first, second = map(Image.fromarray, (RAMP, 255 - RAMP))
    first.save(tmp_path / name, save_all=True, append_images=[second])
    assert "several frames" in decoded(tmp_path / name)[1][0]


def test_float_images_share_one_scale_which_a_site_can_be_given(tmp_path):
    for top in (40, 4000):
        tifffile.imwrite(tmp_path / f"{top}.tif", RAMP / 255 * top)
    dim, bright = tmp_path / "40.tif", tmp_path / "4000.tif"
    assert brightest(dim, bright) == [3, 255]
    assert decode_all([dim, bright], Source(), near=tmp_path).scale.float_range == (0, 4000)
    assert brightest(dim, images={"float-range": (0, 4000)}) == [3]


def test_the_scale_holds_when_the_brightest_image_is_not_among_those_sampled(tmp_path):
    for bits in (10, 12):
        Image.fromarray(wide(bits)).save(tmp_path / f"{bits}.png")
    assert brightest(*[tmp_path / "10.png"] * 59, tmp_path / "12.png") == [64] * 59 + [255]


def test_a_window_widens_an_offset_png(tmp_path):
    Image.fromarray(RAMP + np.uint16(32768)).save(tmp_path / "a.png")
    images, _ = decoded(tmp_path / "a.png", images={"window": "32768,33023"})
    assert np.array_equal(images[0, ..., 0], RAMP)


def as_pydicom_shows(scan):
    """Return pydicom's own output, from 0 to 255 over the range that it can have."""
    values = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, scan)
        return values / np.iinfo(values.dtype).max * 255
    ends = np.array([0, 2**scan.BitsStored - 1]) - scan.PixelRepresentation * 2**scan.BitsStored / 2
    if values.ndim == 2:
        values = processing.apply_voi_lut(processing.apply_modality_lut(values, scan), scan)
        is_bare_ct = scan.get("Modality") == "CT" and "WindowWidth" not in scan
        ends = [-1024, 3071] if is_bare_ct else processing.apply_modality_lut(ends, scan)
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    return np.interp(values, ends, [255, 0] if is_inverted else [0, 255])


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_own_test_images_match_its_pipeline(tmp_path):
    compared = 0
    for path in (Path(pydicom.__file__).parent / "data" / "test_files").rglob("*"):
        try:
            expected = as_pydicom_shows(scan := pydicom.dcmread(path, force=True))
        except Exception:
            continue  # no image, a damaged one, or one whose decoder is not installed
        if int(scan.get("NumberOfFrames") or 1) == 1:
            image = Image.fromarray(expected.round().astype(np.uint8)).convert("RGB")
            result = decode_all([path], Source(image_size=128), near=tmp_path)
            difference = result.images[0].astype(int) - image.resize((128, 128))
            assert not result.failures, result.failures
            assert np.abs(difference).max() <= 2, path.name
            compared += 1
    assert compared >= 40


def test_compressed_dicom_without_a_decoder_names_the_extra():
    path = Path(pydicom.__file__).parent / "data/test_files/MR_small_jpeg_ls_lossless.dcm"
    if pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless).is_available:
        pytest.skip("a decoder is installed")
    assert "fedunlearn[dicom]" in decode_all([path], Source(), near=Path()).failures[0]
