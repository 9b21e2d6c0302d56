"""The twin groups in a split, and the views of each: its real files, and simulated shifts of them.

Shifts of stain, scanner and camera leave every pixel in its place. A change to one changes what the metrics mean.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from burnish.data.augment import blurred
from burnish.data.order import generator
from burnish.data.preprocessing import ImageLike
from burnish.errors import InputError
from burnish.inference.encoder import Picture, Sample
from burnish.readers import Record, open_image, open_image_or_blank
from burnish.readers.intensity import FULL, Intensity
from burnish.readers.names import plain

VERSION = 1
"""Part of the key under which the features of shifted images are cached."""

# The optical density of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_BLANK_BELOW, _BLANK_ABOVE = 0.05, 0.95

Shift = Callable[[Image.Image, float, np.random.Generator], Image.Image]


@dataclass(frozen=True)
class Shifter:
    kinds: tuple[str, ...]
    strength: float
    side: int
    """Shifts are made at the size that the model sees, so that they mean the same for files of any size."""

    def views(self, picture: Picture, count: int) -> list[Picture]:
        return [ShiftedPicture(picture.path, picture.digest, draw, shifter=self) for draw in range(count)]


@dataclass(frozen=True)
class ShiftedPicture(Picture):
    """The draw follows from the file's content, so its features serve every run and every seed."""

    shifter: Shifter = field(kw_only=True)

    @property
    def key(self) -> str:
        kinds, strength = "+".join(sorted(self.shifter.kinds)), float(self.shifter.strength)
        return f"{self.digest} draw {self.copy} of shifts {VERSION}: {kinds} at {strength}"

    def image(self, lenient: bool, intensity: Intensity = FULL) -> ImageLike:
        image = (open_image_or_blank if lenient else open_image)(self.path, self.shifter.side, intensity)
        scale = min(1, self.shifter.side / min(image.size))
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        random = generator("shift", self.digest, self.copy or 0)
        return shifted(image, self.shifter.kinds, self.shifter.strength, random)


def value_of(file: Sample, column: str | None) -> str | None:
    """What a column of the user's table says about this file, if anything."""
    held = file.extra.get(column) if column else None
    return None if held is None or held != held else str(held).strip() or None


TwinGroup = list[Sample]
"""The files that show one subject. The first stands for it."""


def twin_groups(
    records: Sequence[Record], picture_of: Callable[[str], Picture], twin_column: str | None
) -> list[TwinGroup]:
    """In a fixed random order, so that the first few are a fair sample. Without `twin_column`, each has one file."""
    twin_column = require_column(records, "data.twin_column", twin_column)
    groups: dict[tuple[str, str], dict[str, Sample]] = {}
    for record in records:
        if record.image:
            file = Sample(picture_of(record.image), record.name or record.image, record.class_name, record.extra)
            named = value_of(file, twin_column)
            key = ("named", named) if named else ("alone", file.picture.digest)
            groups.setdefault(key, {}).setdefault(file.picture.digest, file)
    ordered = [[files[digest] for digest in sorted(files)] for files in groups.values()]
    return sorted(ordered, key=lambda group: generator("order", group[0].picture.digest).random())


def labelled_files(groups: Sequence[TwinGroup]) -> list[Sample]:
    """None where they would all be of one class."""
    files = [file for group in groups for file in group if file.label is not None]
    return files if len({file.label for file in files}) > 1 else []


def column_named(name: str, rows: Sequence[Sample | Record]) -> str | None:
    """The column as the table spells it."""
    return next((column for row in rows for column in row.extra if plain(column) == plain(name)), None)


def require_column(records: Sequence[Record], setting: str, name: str | None) -> str | None:
    found = column_named(name, records) if name else None
    if name and records and not found:
        others = ", ".join(records[0].extra) or "none"
        raise InputError(f'{records[0].file} has no column "{name}", which {setting} names. Its others are: {others}.')
    return found


def shifted(image: Image.Image, kinds: Sequence[str], strength: float, random: np.random.Generator) -> Image.Image:
    """An RGB image under one draw of each of `kinds`, in the order in which light would meet them."""
    for kind, shift in _SHIFTS.items():
        if kind in kinds:
            image = shift(image, strength, random)
    return image


def _stain(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    gain, offset = np.exp(0.4 * strength * random.uniform(-1, 1, 3)), 0.05 * strength * random.uniform(-1, 1, 3)
    light = np.asarray(image) / 255
    if not _BLANK_BELOW < light.mean() < _BLANK_ABOVE:  # there is nothing to stain
        return image
    amounts = -np.log(np.maximum(light, 1e-6)) @ np.linalg.inv(_STAINS)
    return _as_image(np.exp(-(amounts * gain + offset) @ _STAINS))


def _blur(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    return blurred(image, random.uniform(0.002, 0.023) * strength * min(image.size))


def _exposure(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    """Gamma, and a white balance that only darkens, so that no highlight is clipped."""
    gamma, loss = np.exp(0.25 * strength * random.uniform(-1, 1)), 0.03 * strength * random.uniform(0, 1, 3)
    return _as_image((np.asarray(image) / 255) ** gamma * (1 - loss))


def _noise(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    light = np.asarray(image) / 255
    return _as_image(light + random.normal(0, random.uniform(0.02, 0.08) * strength, light.shape))


def _jpeg(image: Image.Image, strength: float, random: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(np.clip(random.uniform(20, 60) / strength, 1, 95)))
    return Image.open(file).convert("RGB")


def _as_image(light: np.ndarray) -> Image.Image:
    return Image.fromarray((light.clip(0, 1) * 255).round().astype(np.uint8))


_SHIFTS: dict[str, Shift] = {"stain": _stain, "blur": _blur, "exposure": _exposure, "noise": _noise, "jpeg": _jpeg}
