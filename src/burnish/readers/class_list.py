"""The file that names the classes of segmentation masks."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.table import TextFile

CLASS_FILES = ("classes.txt", "class_names.txt", "labelmap.txt", "class_dict.csv", "_classes.csv", "classes.csv")

_FOLDERS_UP = 4
_GAP = r"[\s,;:=]+"
_CODE = rf"(?P<code>#[0-9a-fA-F]{{6}}|\d+{_GAP}\d+{_GAP}\d+|\d+)"
_FORMS = [re.compile(form) for form in (rf"{_CODE}{_GAP}(?P<name>.+)", rf"(?P<name>.+?){_GAP}{_CODE}:*")]


@dataclass
class ClassList:
    path: Path
    names: list[str]
    values: list[int] = field(default_factory=list)
    """Each name's value, where the file gives one."""
    colours: list[int] = field(default_factory=list)
    """Or its colour, as 0xRRGGBB."""


def find_class_list(mask: str) -> ClassList | None:
    """The nearest one, in the mask's folder or a few above it."""
    paths = (folder / name for folder in Path(mask).parents[:_FOLDERS_UP] for name in CLASS_FILES)
    return next((_read(path) for path in paths if path.is_file()), None)


def _read(path: Path) -> ClassList:
    """A line is a name, alone or with a value, `r g b` or `#rrggbb` on either side."""
    lines = [line.strip() for line in TextFile(path).whole().splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ") and line != "__ignore__"]
    lines = lines[path.suffix == ".csv" and not any(map(str.isdigit, "".join(lines[:1]))) :]
    listed = ClassList(path, lines)
    for form in _FORMS:
        matches = [match for line in lines if (match := form.fullmatch(line))]
        codes, names = ([match[part] for match in matches] for part in ("code", "name"))
        # In "grade 1", "grade 2", the numbers are part of the names.
        if len(set(codes)) == len(set(names)) == len(lines):
            if all(map(str.isdigit, codes)):
                return ClassList(path, names, values=list(map(int, codes)))
            if not any(map(str.isdigit, codes)):
                return ClassList(path, names, colours=list(map(colour_of, codes)))
    if repeated := [name for at, name in enumerate(lines) if name in lines[:at]]:
        raise InputError(f'{path} names the class "{repeated[0]}" twice. Give each class a name of its own.')
    return listed


def colour_of(code: str) -> int:
    if code.startswith("#"):
        return int(code[1:], 16)
    red, green, blue = map(int, re.split(_GAP, code))
    return red << 16 | green << 8 | blue
