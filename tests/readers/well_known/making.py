"""What the imitations are made of."""

import io
import json
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tests.readers.drawn import picture, save

PHOTO, MASK = "photo", "mask"
N = range(1, 9)
TRAIN, VAL = N[:6], N[6:]
LAYOUTS = {}


class Layout(NamedTuple):
    files: dict
    records: list
    """With "split", where the data has its own."""
    data: str = "."
    settings: dict = {}  # noqa: RUF012
    unused: tuple = ()
    """What the warnings must name as not used. Nothing else may be."""
    said: str = ""
    """What the report must say of a doubt."""


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def encoded(name, kind):
    image, content = picture(zlib.crc32(name.encode())), io.BytesIO()
    if kind == MASK:
        image = Image.new("L", image.size)
        image.paste(1 if name.endswith(".png") else 255, (8, 8, 16, 16))
    image.save(content, Image.registered_extensions()[Path(name).suffix.lower()])
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        if content in (PHOTO, MASK):
            content = encoded(name, content)
        save(root / name, content if isinstance(content, str | bytes) else json.dumps(content))
    return root


def shard(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, held in members.items():
            held = encoded(name, held) if held in (PHOTO, MASK) else held
            held = held.encode() if isinstance(held, str) else held
            member = tarfile.TarInfo(name)
            member.size = len(held)
            archive.addfile(member, io.BytesIO(held))
    return content.getvalue()


def each(pattern, content=PHOTO, numbers=N):
    return {spelt(pattern, n): content(n) if callable(content) else content for n in numbers}


def spelt(pattern, n):
    return pattern.format(n=n, split=split(n), animal=animal(n))


def split(n):
    return "train" if n <= 6 else "val"


def animal(n):
    return ("cat", "dog")[n % 2]


def tags(n):
    return [["clear"], ["clear", "water"], ["haze", "water"], ["haze"]][n % 4]


def said(n):
    return f"A {animal(n)}, number {n}, sits here."


def asked(n):
    return f"Which animal is number {n}?"


def records(pattern, numbers=N, **roles):
    made = [{role: value(n) if callable(value) else spelt(value, n) for role, value in roles.items()} for n in numbers]
    return [({"image": spelt(pattern, n)} if pattern else {}) | record for n, record in zip(numbers, made)]


def lines(pattern, numbers=N):
    return "".join((pattern(n) if callable(pattern) else spelt(pattern, n)) + "\n" for n in numbers)


def by_split(pattern, line):
    return {pattern.format(split=name): lines(line, [n for n in N if split(n) == name]) for name in ("train", "val")}


def masked(image, mask, more=None, unused=(), **roles):
    files = each(image) | each(mask, MASK) | (more or {})
    return Layout(files, records(image, mask=mask, **roles), unused=unused)


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def tables(pattern, header, line):
    return {name: f"{header}\n{text}" for name, text in by_split(pattern, line).items()}


def number(n):
    return str(n % 2)


def nothing(n):
    return None
