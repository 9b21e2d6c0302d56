"""The one decoder, for the check, training, evaluation and inference."""

import hashlib
import io
import os
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from burnish import console
from burnish.errors import BurnishError, InputError, import_extra
from burnish.files import PARTIAL, cache_root, require_space, writing
from burnish.readers.names import is_image_name
from burnish.readers.picture import orientation, to_rgb
from burnish.readers.record import MAX_PIXELS

# The content decides among these, whatever the name says. Formats that Pillow hands to other programs are left out.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_LARGE_PIXELS = 30_000_000
_one_large_image = threading.Lock()
_warned: set[str] = set()


@dataclass(frozen=True)
class ImageBytes:
    """An image that was read from inside another file."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


Stored = Path | str | ImageBytes


class UnreadableImage(InputError):
    def __init__(self, path: Stored, problem: str) -> None:
        super().__init__(path, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]} {self.problem}. Replace or remove it."


def open_image(path: Stored, min_side: int | None = None) -> Image.Image:
    """Decode to upright RGB. A large JPEG is decoded at reduced size, with a short side of `2 * min_side` or more."""
    return decode(path, min_side)[0]


def open_image_or_blank(path: Stored, min_side: int | None = None) -> Image.Image:
    """For training: a file that has gone bad since the check gives a grey square and one warning in each process."""
    try:
        return open_image(path, min_side)
    except UnreadableImage as error:
        if str(path) not in _warned:
            _warned.add(str(path))
            console.warn(f"{path} {error.problem}, though it passed the check. A grey image stands in for it.")
        return Image.new("RGB", (min_side or 224,) * 2, (128, 128, 128))


def decode(path: Stored, min_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """The picture, and its upright width and height at full size."""
    too_large = f"is over the limit of {MAX_PIXELS:,} pixels"
    try:
        with _identify(path) as image:
            stored = image.size
            if stored[0] * stored[1] > MAX_PIXELS:
                raise UnreadableImage(path, too_large)
            if min_side:
                image.draft(None, (2 * min_side, 2 * min_side))
            reduced = image.size != stored
            with _one_large_image if image.width * image.height > _LARGE_PIXELS else nullcontext():
                picture = to_rgb(image)
            if not reduced:
                return picture, picture.size
            return picture, (stored[1], stored[0]) if 5 <= orientation(image) <= 8 else stored
    except BurnishError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, too_large) from error
    except FileNotFoundError as error:
        raise UnreadableImage(path, "does not exist") from error
    except UnidentifiedImageError as error:
        size = len(path.content) if isinstance(path, ImageBytes) else os.path.getsize(path)
        raise UnreadableImage(path, "is not an image" if size else "is an empty file") from error
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        cause = getattr(error, "strerror", None)
        raise UnreadableImage(path, f"cannot be read ({cause})" if cause else f"is damaged ({error})") from error


def _identify(path: Stored) -> Image.Image:
    source = io.BytesIO(path.content) if isinstance(path, ImageBytes) else path
    try:
        return Image.open(source, formats=_FORMATS)
    except UnidentifiedImageError:
        with io.BytesIO(path.content) if isinstance(path, ImageBytes) else open(path, "rb") as file:
            start = file.read(12)
        if start[4:8] != b"ftyp" or start[8:] not in _HEIF_BRANDS:
            raise
    # Made directly, since registering the format would change what Pillow opens for the whole process.
    heif_image = import_extra("pillow_heif", "heif", f"Reading {path}").HeifImageFile
    return heif_image(io.BytesIO(path.content) if isinstance(path, ImageBytes) else path)


class Extracted(NamedTuple):
    """An image that lives inside another file, copied to the cache."""

    path: str
    name: str


def extract(content: bytes, name: str) -> str:
    """The copy is named after its content, so no name in an archive decides where anything is written."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    suffix = os.path.splitext(name.rstrip())[1].lower() if is_image_name(name) else ""
    path = cache_root().absolute() / "images" / digest[:2] / (digest + suffix)
    with suppress(OSError):
        if path.stat().st_size == len(content):
            return str(path)
    require_space(path.parent, len(content), "unpacking images", "Free some space, or set BURNISH_CACHE.")
    # No sync for each of many small files: one that a power cut leaves short is written again.
    aside = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.write_bytes(content)
        aside.replace(path)
    return str(path)
