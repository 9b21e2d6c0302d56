"""Images with more than 8 bits or three bands, and DICOM, as 8-bit RGB pictures. Releases carry a copy of this file.

An intensity range is the pair of values that become black and white, or one of two words: "full" is the range of the
file's type, and "per_image" one that suits each image. Under both, a DICOM file is shown through its own window.
"""

import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from burnish.readers.picture import orientation, to_rgb

Range = Sequence[float] | str
Bands = Sequence[int] | None

_MOST_PIXELS = 178_956_970  # as in Pillow
_MOST_SAMPLES = 8 * _MOST_PIXELS
_PILLOW_MOST_BANDS = 6
_MEASURED_SIDE = 512
_TAIL_PERCENT = 0.1
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG\r\n\x1a\n"
_NO_DATA_TAG = 42113  # GDAL's


class UnusableImage(ValueError):
    pass


@dataclass
class Samples:
    values: np.ndarray
    """(height, width, 1 or 3), with NaN for no data."""
    bands: int
    """How many there were to choose from."""
    full: tuple[float, float] | None
    """The range of their type, unless they are floats."""
    window: tuple[float, float] | None = None
    inverted: bool = False
    alpha: Image.Image | None = None
    orientation: int = 1

    @property
    def is_deep(self) -> bool:
        return self.full != (0, 255)

    def span(self) -> tuple[float, float]:
        """The lowest and the highest value, but for a few dead or hot pixels."""
        step = 1 + max(self.values.shape) // _MEASURED_SIDE
        some = self.values[::step, ::step]
        some = np.sort(some[np.isfinite(some)])
        if not some.size:
            return 0, 1
        tail = math.ceil(some.size * _TAIL_PERCENT / 100) if some.size >= 100 else 0
        low, high = (some[tail], some[-1 - tail]) if some[tail] < some[-1 - tail] else (some[0], some[-1])
        return float(low), float(high)

    def range(self, wanted: Range) -> tuple[float, float]:
        """8-bit samples are never stretched."""
        if not self.is_deep:
            return self.window or (0, 255)
        if not isinstance(wanted, str):
            return wanted[0], wanted[1]
        if wanted == "per_image":
            return self.window or rounded_range(*self.span())
        return self.window or self.full or _usual_range_of_floats(self.values)

    def picture(self, wanted: Range) -> Image.Image:
        low, high = self.range(wanted)
        with np.errstate(over="ignore"):
            levels = (self.values.astype(np.promote_types(self.values.dtype, np.float32)) - low) * (255 / (high - low))
        levels = np.rint(np.nan_to_num(levels, copy=False).clip(0, 255)).astype(np.uint8)
        levels = 255 - levels if self.inverted else levels
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if self.alpha:
            image.putalpha(self.alpha)
        if self.orientation != 1:
            image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return to_rgb(image)


def rounded_range(low: float, high: float) -> tuple[float, float]:
    """Values that fill half of 0 to 1, or of a depth such as 12 bits, get all of it, so that none is clipped."""
    top = 1 if high <= 1 else 2 ** max(8, math.ceil(math.log2(high + 1))) - 1
    if low >= 0 and (high - low >= top / 2 or high == low):
        return 0, top
    return low, high if high > low else low + abs(low)


def _usual_range_of_floats(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if low >= 0 and high <= 65535:
        return 0, next(top for top in (1, 255, 65535) if high <= top)
    return low, high if high > low else low + abs(low)


def picture_of(image: Any, wanted: Range, bands: Bands = None) -> Image.Image:
    """A path, an open file, a Pillow image, an array or a pydicom data set as the picture that a model sees."""
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            return picture_of(file, wanted, bands)
    if isinstance(image, Image.Image):
        # Until Pillow has loaded a file, the bits and the bands that it would drop can still be had.
        source = getattr(image, "fp", None) if getattr(image, "tile", None) and not image.tell() else None
        found = (source and in_file(source, wanted, bands)) or in_image(image, wanted, bands)
        return found.picture(wanted) if found else to_rgb(image)
    if hasattr(image, "read"):
        found = in_file(image, wanted, bands)
        return found.picture(wanted) if found else picture_of(Image.open(without_large_chunks(image)), wanted, bands)
    if hasattr(image, "PhotometricInterpretation"):
        return _in_dicom(image).picture(wanted)
    values = bands_last(np.asarray(image))
    if values.dtype in (np.uint8, bool) and values.shape[2] <= 4:
        return picture_of(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), wanted, bands)
    return _in_array(values, bands).picture(wanted)


def bands_last(values: np.ndarray) -> np.ndarray:
    """(height, width, bands). The bands come first if that axis is the shorter, unless the first two form a square."""
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "buif":
        raise ValueError(f"an image has numbers along two or three axes, not {values.dtype} of shape {values.shape}")
    if values.ndim == 2:
        return values[..., None]
    first, second, last = values.shape
    return np.moveaxis(values, 0, 2) if first < last and first != second and last != 3 else values


def in_image(image: Image.Image, wanted: Range, bands: Bands) -> Samples | None:
    """None where `to_rgb` shows the image as it is wanted."""
    is_deep = image.mode == "F" or image.mode.startswith("I")
    if not ((is_deep and wanted != "full") or (bands and image.mode == "RGBA")):
        return None
    found = _in_array(bands_last(np.asarray(image)), bands, getattr(image, "tag_v2", {}).get(_NO_DATA_TAG))
    found.orientation = orientation(image)
    return found


def in_file(file: IO[bytes], wanted: Range, bands: Bands) -> Samples | None:
    """None where Pillow reads all of the file that is wanted."""
    file.seek(0)
    start = file.read(132)
    if start[128:] == b"DICM":
        file.seek(0)
        return _in_dicom(import_module("pydicom").dcmread(file))
    if start.startswith(_PNG) and start[24:26] in (b"\x10\x02", b"\x10\x06") and (bands or wanted != "full"):
        return _in_16_bit_colour(without_large_chunks(file), bands)
    if not start.startswith(_TIFF):
        return None
    tags = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if b"+" in start[:4] else 8])
    file.seek(tags.next)
    tags.load(file)
    count, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    if (bands and (count > 1 or tags.next)) or count > _PILLOW_MOST_BANDS:
        return _in_tiff(file, bands)
    if count == 1 and bits <= 16 and max(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) < 3:
        return None
    try:
        image = Image.open(file, formats=["TIFF"])
    except Image.UnidentifiedImageError:
        return _in_tiff(file, bands)
    if count == 1 or wanted == "full" or (bits <= 8 and len(image.getbands()) >= min(count, 3)):
        return None
    return _in_16_bit_colour(file, bands) or _in_tiff(file, bands)


def without_large_chunks(file: IO[bytes]) -> IO[bytes]:
    """Pillow refuses a PNG whose profile or text unpacks to over 1 MB. A picture needs neither."""
    file.seek(0)
    if file.read(8) != _PNG:
        return file
    kept = [_PNG]
    while head := file.read(8):
        length = int.from_bytes(head[:4], "big")
        body = file.read(length + 4)
        if head[4:] not in (b"iCCP", b"zTXt", b"iTXt") or length < 1000 or b"rientation" in body[:65536]:
            kept += [head, body]
    return io.BytesIO(b"".join(kept))


def _in_array(values: np.ndarray, bands: Bands, no_data: str | None = None) -> Samples:
    count, kind = values.shape[2], values.dtype.kind
    chosen = bands if bands and count > 1 else (1, 2, 3) if count > 2 else (1,)
    if max(chosen) > count:
        raise UnusableImage(f"has {count} bands, and data.bands, which counts from 1, asks for band {max(chosen)}")
    full = None if kind == "f" else (0, 255) if values.dtype == np.uint8 else (0, 65535)
    values = values[..., [band - 1 for band in chosen]]
    if no_data and full != (0, 255):
        values = np.where(np.isclose(values, float(no_data), rtol=1e-7, atol=0), np.nan, values)
    return Samples(values, count, full)


def _in_16_bit_colour(file: IO[bytes], bands: Bands) -> Samples | None:
    """Pillow keeps the upper byte of each sample. Told the other byte order, it keeps the lower."""
    upper: Any = Image.open(file)
    lower: Any = Image.open(file)
    for at, tile in enumerate(lower.tile):
        mode, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args
        is_planar = getattr(lower, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        if is_planar or not re.fullmatch("RGB[AX]?;16[BLN]", mode):
            return None
        lower.tile[at] = tile._replace(args=(mode[:-1] + ("L" if mode[-1] == "B" else "B"), *rest))
    found = _in_array(np.asarray(upper).astype(np.uint16) << 8 | np.asarray(lower), bands)
    found.orientation = orientation(upper)
    if upper.format == "PNG" and upper.mode == "RGBA" and not bands:  # a TIFF's fourth band is more often infrared
        found.alpha, found.bands = upper.getchannel("A"), 3
    return found


def _in_tiff(file: IO[bytes], bands: Bands) -> Samples:
    file.seek(0)
    with import_module("tifffile").TiffFile(file, name="image.tif") as tiff:
        page = tiff.pages.first
        # Where each page holds one band, the pages are the bands.
        source = tiff.series[0] if bands and page.samplesperpixel == 1 else page
        _refuse_if_large(page.imagewidth * page.imagelength, source.size)
        values = source.asarray()
        axis = next((source.axes.index(name) for name in "SC" if name in source.axes), None)
        is_named = axis is not None and values.ndim == 3
        values = np.moveaxis(values, axis or 0, 2) if is_named else bands_last(values)
        found = _in_array(values, bands, page.tags.valueof(_NO_DATA_TAG))
        found.orientation = int(page.tags.valueof(ExifTags.Base.Orientation.value, 1))
    return found


def _in_dicom(scan: Any) -> Samples:
    pixels = import_module("pydicom.pixels")
    if "Rows" not in scan or not any(name in scan for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnusableImage("is a DICOM file that holds no image")
    _refuse_if_large(scan.Rows * scan.Columns, 0)
    try:
        values = pixels.pixel_array(scan, index=0)
    except RuntimeError as error:
        kind = scan.file_meta.TransferSyntaxUID.name
        raise UnusableImage(f'is damaged, or its compression ({kind}) needs: pip install "pylibjpeg[all]"') from error
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, scan)
        return Samples((values >> 8 * (values.itemsize - 1)).astype(np.uint8)[..., :3], 3, (0, 255))
    found = _in_array(values if values.ndim == 3 else values[..., None], None)
    rescaling, shown = (_tags_of_frame(scan, name) for name in ("PixelValueTransformation", "FrameVOILUT"))
    if found.full:
        levels = 2**scan.BitsStored
        ends = np.array([0, levels - 1]) - (levels // 2 if scan.PixelRepresentation else 0)
        low, high = sorted(map(float, pixels.apply_modality_lut(ends, rescaling)))
        found.full = (low, high) if low < high else found.full
    if values.ndim == 2:
        found.values = pixels.apply_modality_lut(values, rescaling)[..., None]
        found.inverted = scan.PhotometricInterpretation == "MONOCHROME1"
        centre, width = (np.ravel(shown.get(name, None))[0] for name in ("WindowCenter", "WindowWidth"))
        if centre is not None and width is not None and width > 0:
            is_exact = width <= 1 or shown.get("VOILUTFunction") == "LINEAR_EXACT"
            found.window = float(centre - width / 2), float(centre + width / 2 - (0 if is_exact else 1))
    return found


def _tags_of_frame(scan: Any, name: str) -> Any:
    """Enhanced CT and MR files keep the rescaling and the window in groups, for each frame or for all."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if scan.get(groups) and (found := scan.get(groups)[0].get(f"{name}Sequence")):
            return found[0]
    return scan


def _refuse_if_large(pixels: int, samples: int) -> None:
    if pixels > _MOST_PIXELS or samples > _MOST_SAMPLES:
        raise Image.DecompressionBombError(f"{max(pixels, samples):,} samples are too many")
