import sys

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from burnish.errors import InputError, MachineError
from burnish.readers import open_image, to_rgb
from burnish.readers.images import decode_to_check
from burnish.readers.intensity import FULL, Intensity
from burnish.readers.samples import picture_of
from tests.readers.deep import levels, save_colour_png, save_deep, save_dicom, scene, shows
from tests.readers.drawn import picture, save_picture

NARROW = Intensity((1000, 3000))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_a_file_picks_its_own_range_unless_it_is_given_one(tmp_path, name):
    values = scene(0)
    path = save_deep(tmp_path / name, values)
    assert shows(open_image(path), levels(values, 0, 4095))
    assert shows(open_image(path, None, NARROW), levels(values, 1000, 3000))
    assert np.array_equal(open_image(path, None, FULL), to_rgb(Image.open(path)))


def test_hot_pixels_and_missing_data_do_not_set_the_range(tmp_path):
    values = scene(0)
    values[0, 0] = 65535
    assert shows(open_image(save_deep(tmp_path / "a.png", values)), levels(values, 0, 4095))
    heights = scene(0).astype(np.float32)
    heights[:5], heights[5] = -9999, np.nan
    path = save_deep(tmp_path / "a.tif", heights, tiffinfo={42113: "-9999"})
    assert shows(open_image(path), levels(np.nan_to_num(heights), 0, 4095))


def test_8_bits_are_never_stretched(tmp_path):
    assert np.array_equal(open_image(save_picture(tmp_path / "a.png", 0), None, NARROW), picture(0))


@pytest.mark.parametrize(
    "options", [None, {}, {"byteorder": ">"}, {"compression": "lzw", "predictor": True}, {"planarconfig": "separate"}]
)
def test_16_bit_colour_keeps_its_lower_byte(tmp_path, options):
    values, path = scene(0, bands=3), tmp_path / "a.tif"
    if options is None:
        path = save_colour_png(tmp_path / "a.png", values)
    else:
        tifffile.imwrite(
            path, np.moveaxis(values, 2, 0) if "planarconfig" in options else values, photometric="rgb", **options
        )
    assert shows(open_image(path), levels(values, 0, 4095))
    assert shows(picture_of(Image.open(path), NARROW.range), levels(values, 1000, 3000))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32", "float64"])
@pytest.mark.parametrize("count", [4, 5, 13])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_bands_count_from_1_however_they_are_stored(tmp_path, layout, count, dtype):
    values, path = scene(0, high=255, bands=count).astype(dtype), tmp_path / "a.tif"
    stored = values if layout == "contig" else np.moveaxis(values, 2, 0)
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=None if layout == "pages" else layout)
    assert shows(open_image(path, None, Intensity((0, 255), (4, 2, 1))), values[..., [3, 1, 0]].astype(float))
    assert shows(open_image(path, None, Intensity((0, 255), (count,))), levels(values[..., -1], 0, 255))
    assert shows(picture_of(stored, (0, 255), (4, 2, 1)), values[..., [3, 1, 0]].astype(float))
    assert shows(open_image(path), levels(values[..., 0] if layout == "pages" else values[..., :3], 0, 255))
    with pytest.raises(InputError, match=f"a.tif has {count} bands, and .* band 14"):
        open_image(path, None, Intensity("full", (14, 2, 1)))


def test_a_deep_image_is_turned_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    for name in ("a.png", "a.tif"):
        path = save_deep(tmp_path / name, scene(0), exif=exif)
        assert shows(open_image(path), levels(np.rot90(scene(0), -1), 0, 4095))


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_is_rescaled_and_shown_through_its_window_as_pydicom_does_it(tmp_path, interpretation):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [2000, 40], "WindowWidth": [3000, 80]}
    path = save_dicom(tmp_path / "a.dcm", scene(0), interpretation, **tags)
    scan = pydicom.dcmread(path)
    units = pydicom.pixels.apply_modality_lut(scan.pixel_array, scan)
    windowed = pydicom.pixels.apply_windowing(units, scan)

    def seen(expected):
        return 255 - expected if interpretation == "MONOCHROME1" else expected

    for shown in (open_image(path), open_image(path, None, FULL), picture_of(scan, "full")):
        assert shows(shown, seen(levels(windowed, windowed.min(), windowed.max())))
    assert shows(open_image(path, None, NARROW), seen(levels(units, 1000, 3000)))


def test_dicom_without_a_window_has_the_range_of_its_bits_and_gives_its_first_frame(tmp_path):
    path = save_dicom(tmp_path / "a.dcm", np.stack([scene(0, high=500), scene(1)]))
    assert shows(open_image(path, None, FULL), levels(scene(0, high=500), 0, 4095))
    path = save_dicom(tmp_path / "b.dcm", np.asarray(picture(0)), "RGB", 8)
    assert np.array_equal(open_image(path, None, NARROW), picture(0))


def test_a_missing_extra_gives_its_command_and_a_cut_file_is_damaged(tmp_path, monkeypatch):
    path = save_dicom(tmp_path / "a.dcm", scene(0))
    (tmp_path / "cut.dcm").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"cut\.dcm is damaged"):
        open_image(tmp_path / "cut.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(MachineError, match=r"\.\[dicom\]"):
        open_image(path)


def test_a_png_with_a_large_profile_is_read_and_pillow_keeps_its_limit(tmp_path):
    path = save_picture(tmp_path / "a.png", 0, icc_profile=bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))
    assert np.array_equal(open_image(path), picture(0))
    with pytest.raises(ValueError, match="too large"):
        Image.open(path)


def test_a_run_that_was_read_by_the_first_rules_still_skips_what_it_skipped(tmp_path):
    save_picture(tmp_path / "a.png", 0, icc_profile=bytes(2_000_000))
    tifffile.imwrite(tmp_path / "b.tif", scene(0, bands=5), photometric="minisblack", planarconfig="contig")
    for path in (tmp_path / "a.png", tmp_path / "b.tif"):
        assert decode_to_check(path, 32, 2)[0].mode == "RGB"
        with pytest.raises(InputError):
            decode_to_check(path, 32, 1)


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_enhanced_dicom_has_its_rescaling_and_window_in_groups(tmp_path, groups):
    group = pydicom.Dataset()
    group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [pydicom.Dataset()], [pydicom.Dataset()]
    group.PixelValueTransformationSequence[0].update({"RescaleSlope": 2, "RescaleIntercept": -1000})
    group.FrameVOILUTSequence[0].update({"WindowCenter": 2000, "WindowWidth": 3000})
    path = save_dicom(tmp_path / "scan.dcm", scene(0), **{groups: [group]})
    assert shows(open_image(path), levels(2.0 * scene(0) - 1000, 500, 3499))
