import pickle
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from burnish.errors import InputError
from burnish.readers import open_image, open_image_or_blank, to_rgb
from burnish.readers.names import is_image_name
from tests.readers.drawn import checked, picture, save, save_picture


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("name, dtype", [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.tif", "<i4")])
def test_16_bits_are_scaled_to_their_8_bit_twin(tmp_path, name, dtype):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * 257).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(open_image(tmp_path / name), np.dstack([ramp] * 3))


@pytest.mark.parametrize("values", [[0, 0.2, 1], [0, 51, 255], [-1000, -600, 1000]])
def test_floats_span_the_range(values):
    assert np.asarray(to_rgb(Image.fromarray(np.float32([values]))))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_as_pillow_applies_it(tmp_path, orientation, suffix):
    path = save_picture(tmp_path / f"a{suffix}", 0, exif=turned(orientation), lossless=True)
    with Image.open(path) as stored:
        upright = ImageOps.exif_transpose(stored)
    assert upright.size == ((20, 24) if orientation > 4 else (24, 20))
    assert np.array_equal(open_image(path), upright)
    assert np.array_equal(to_rgb(open_image(path)), upright)


def test_what_is_transparent_is_white(tmp_path):
    Image.fromarray(np.uint8([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 128]]])).save(tmp_path / "a.png")
    assert np.asarray(open_image(tmp_path / "a.png")).tolist() == [[[255, 0, 0], [255] * 3, [127] * 3]]
    Image.new("P", (1, 1), 0).save(tmp_path / "a.gif", transparency=0)
    assert open_image(tmp_path / "a.gif").getpixel((0, 0)) == (255, 255, 255)


def test_cmyk_is_not_inverted_and_the_content_outweighs_the_name(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 60)).convert("CMYK").save(tmp_path / "a.png", "JPEG", quality=95)
    assert distance(open_image(tmp_path / "a.png"), (200, 30, 60)).max() <= 3


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBa", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"]),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.binary(min_size=100, max_size=100),
)
def test_any_mode_becomes_rgb_and_stays_so(mode, size, content):
    once = to_rgb(Image.frombytes(mode, size, content))
    assert (once.mode, once.size) == ("RGB", size)
    assert np.array_equal(to_rgb(once), once)


def test_a_large_jpeg_is_decoded_at_reduced_size_and_measured_at_full_size(tmp_path):
    picture(0, (8, 6)).resize((1600, 1200)).save(tmp_path / "a.jpg", exif=turned(6))
    small, full = open_image(tmp_path / "a.jpg", min_side=100), open_image(tmp_path / "a.jpg")
    assert (small.size, full.size) == ((300, 400), (1200, 1600))
    assert distance(small, full.reduce(4)).mean() < 2
    assert list(checked(tmp_path).sizes.values()) == [(1200, 1600)]


@pytest.mark.parametrize("side", [14_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = save_picture(tmp_path / "a.png", 0).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    save(tmp_path / "a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"a\.png is over the limit of 178,956,970 pixels"):
        open_image(tmp_path / "a.png")


def test_a_file_that_goes_bad_is_grey_with_one_warning(tmp_path, capsys):
    path = save_picture(tmp_path / "a.png", 0)
    assert np.array_equal(open_image_or_blank(path), picture(0))
    path.unlink()
    assert [open_image_or_blank(path).getcolors()[0][1] for _ in range(2)] == [(128, 128, 128)] * 2
    assert capsys.readouterr().err.count("a.png does not exist") == 1
    with pytest.raises(InputError) as raised:
        open_image(path)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_real_unusual_files(shared_data):
    root = shared_data / "image_formats"
    opened = {path.name: open_image(path) for path in root.glob("*/*") if is_image_name(path.name)}
    assert len(opened) == len(list(root.glob("*/*.*"))) - 1
    assert all(image.mode == "RGB" and np.asarray(image).min() < 255 for image in opened.values())
    for name in ("hopper.avif", "hopper.bmp", "hopper.gif", "hopper.webp", "hopper_orientation_6.webp"):
        assert distance(opened[name], opened["hopper.jpg"]).mean() < 12, name
    assert distance(opened["pil_sample_cmyk.jpg"], opened["pil_sample_rgb.jpg"]).mean() < 12
