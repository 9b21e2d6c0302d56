"""The things in a split, and the views of each: its real files, and simulated shifts of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from burnish.data.order import generator
from burnish.data.preprocessing import ImageLike
from burnish.errors import InputError
from burnish.inference.encoder import Picture
from burnish.readers import Record, open_image, open_image_or_blank
from burnish.readers.names import plain
from burnish.recipes.refine import shifts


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
        return f"{self.digest} draw {self.copy} of shifts {shifts.VERSION}: {kinds} at {strength}"

    def image(self, lenient: bool) -> ImageLike:
        image = (open_image_or_blank if lenient else open_image)(self.path, self.shifter.side)
        scale = min(1, self.shifter.side / min(image.size))
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        random = generator("shift", self.digest, self.copy or 0)
        return shifts.shifted(image, self.shifter.kinds, self.shifter.strength, random)


@dataclass(frozen=True)
class File:
    picture: Picture
    name: str
    label: str | None
    extra: Mapping[str, Any]

    @property
    def image(self) -> str:
        return self.picture.path

    def value(self, column: str | None) -> str | None:
        """What a column of the user's table says about this file, if anything."""
        held = self.extra.get(column) if column else None
        return None if held is None or held != held else str(held).strip() or None


Thing = list[File]
"""The files that show one thing. The first stands for it."""


def things_in(records: Sequence[Record], picture_of: Callable[[str], Picture], twin_column: str | None) -> list[Thing]:
    """In a fixed random order, so that the first few are a fair sample. Without `twin_column`, each has one file."""
    twin_column = require_column(records, "data.twin_column", twin_column)
    things: dict[tuple[str, str], dict[str, File]] = {}
    for record in records:
        if record.image:
            file = File(picture_of(record.image), record.name or record.image, record.label, record.extra)
            named = file.value(twin_column)
            key = ("named", named) if named else ("alone", file.picture.digest)
            things.setdefault(key, {}).setdefault(file.picture.digest, file)
    ordered = [[files[digest] for digest in sorted(files)] for files in things.values()]
    return sorted(ordered, key=lambda thing: generator("order", thing[0].picture.digest).random())


def labelled_files(things: Sequence[Thing]) -> list[File]:
    """None where they would all be of one class."""
    files = [file for thing in things for file in thing if file.label is not None]
    return files if len({file.label for file in files}) > 1 else []


def column_named(name: str, rows: Sequence[File | Record]) -> str | None:
    """The column as the table spells it."""
    return next((column for row in rows for column in row.extra if plain(column) == plain(name)), None)


def require_column(records: Sequence[Record], setting: str, name: str | None) -> str | None:
    found = column_named(name, records) if name else None
    if name and records and not found:
        others = ", ".join(records[0].extra) or "none"
        raise InputError(f'{records[0].file} has no column "{name}", which {setting} names. Its others are: {others}.')
    return found
