"""Drawn scenes with captions and questions, for the demo and for tests: only the picture holds the answers."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from burnish.data.order import generator
from burnish.files import scratch_folder, sha256
from burnish.outputs import real_path, replace_folder

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (50, 90, 230),
    "yellow": (240, 210, 40),
    "purple": (150, 60, 200),
    "orange": (245, 135, 30),
}
GROUNDS = {"white": (245, 245, 245), "grey": (135, 135, 135), "black": (20, 20, 20)}
SHAPES = ("circle", "square", "triangle", "cross")
COUNTS = ("one", "two", "three")
PLACES = ("left", "right", "top", "bottom")
ROWS = ("top", "upper", "lower", "bottom")
COLUMNS = ("first", "second", "third", "fourth")
_SIDES = {"circle": 40, "triangle": 3, "square": 4}


class Scene(NamedTuple):
    number: str
    colour: str
    shape: str
    place: str
    ground: str

    def captions(self) -> list[str]:
        plural = "" if self.number == "one" else "es" if self.shape == "cross" else "s"
        things = f"{self.number} {self.colour} {self.shape}{plural}"
        return [
            f"{things} at the {self.place} on a {self.ground} background",
            f"a {self.ground} picture with {things} near the {self.place} edge",
        ]

    def answers(self) -> dict[str, str]:
        return {
            "What colour are the shapes?": self.colour,
            "How many shapes are there?": self.number,
            "Where are the shapes?": self.place,
        }

    def draw(self, size: int, random: np.random.Generator) -> Image.Image:
        image = Image.new("RGB", (size, size), GROUNDS[self.ground])
        pen, fill = ImageDraw.Draw(image), COLOURS[self.colour]
        for slot in random.permutation(3)[: COUNTS.index(self.number) + 1]:
            along = 0.18 + 0.32 * slot + random.uniform(-0.03, 0.03)
            across = (0.2 if self.place in ("left", "top") else 0.8) + random.uniform(-0.04, 0.04)
            x, y = (size * value for value in ((across, along) if self.place in ("left", "right") else (along, across)))
            r = size * random.uniform(0.09, 0.12)
            if self.shape == "circle":
                pen.ellipse((x - r, y - r, x + r, y + r), fill)
            elif self.shape == "triangle":
                pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
            else:
                arm = r if self.shape == "square" else r / 3
                pen.rectangle((x - r, y - arm, x + r, y + arm), fill)
                pen.rectangle((x - arm, y - r, x + arm, y + r), fill)
        return image


class Board(NamedTuple):
    """One coloured shape among fifteen grey ones. Pooled features lose its shape and place, so training has work."""

    colour: str
    shape: str
    row: str
    column: str

    def captions(self) -> list[str]:
        return [f"the {self.colour} {self.shape} in the {self.row} row, {self.column} column"]

    def draw(self, size: int, random: np.random.Generator) -> Image.Image:
        image = Image.new("RGB", (size, size), GROUNDS["white"])
        pen, cell = ImageDraw.Draw(image), size / len(ROWS)
        for row, column in itertools.product(ROWS, COLUMNS):
            centre = cell * (np.array([COLUMNS.index(column), ROWS.index(row)]) + random.uniform(0.43, 0.57, size=2))
            is_named = (row, column) == (self.row, self.column)
            sides = _SIDES[self.shape if is_named else random.choice(list(_SIDES))]
            fill = COLOURS[self.colour] if is_named else (170, 170, 170)
            pen.regular_polygon((centre[0], centre[1], 0.36 * cell), sides, fill=fill)
        return image


def write_scenes(folder: Path, *, train: int, val: int, size: int = 224, questions: bool = False) -> Path:
    """Write `train/` and `val/`, each with its images and a `metadata.jsonl`. No scene is on both sides."""
    scenes = _shuffled([Scene(*parts) for parts in itertools.product(COUNTS, COLOURS, SHAPES, PLACES, GROUNDS)])
    splits = {"val": scenes[:val], "train": list(itertools.islice(itertools.cycle(scenes[val:]), train))}
    return _write(folder, splits, size, questions)


def write_boards(folder: Path, *, train: int, val: int) -> Path:
    """Likewise. A caption can be on both sides, among other grey shapes."""
    kinds = itertools.product(list(COLOURS)[:4], _SIDES, ROWS, COLUMNS)
    boards = itertools.cycle(_shuffled([Board(*parts) for parts in kinds]))
    splits = {"val": list(itertools.islice(boards, val)), "train": list(itertools.islice(boards, train))}
    return _write(folder, splits, 224, questions=False)


def _shuffled(scenes: list[Any]) -> list[Any]:
    return [scenes[position] for position in generator("scenes").permutation(len(scenes))]


def _write(folder: Path, splits: dict[str, list[Any]], size: int, questions: bool) -> Path:
    with scratch_folder(real_path(folder)) as aside:
        for split, chosen in splits.items():
            (aside / split).mkdir()
            rows = []
            for number, scene in enumerate(chosen):
                name = f"{number:04d}-{'-'.join(scene)}.png"
                scene.draw(size, generator(split, number)).save(aside / split / name, compress_level=1)
                if questions:
                    rows += [{"file_name": name, "question": q, "answer": a} for q, a in scene.answers().items()]
                else:
                    rows += [{"file_name": name, "caption": caption} for caption in scene.captions()]
            (aside / split / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        drawn = {path.relative_to(aside).as_posix(): sha256(path) for path in aside.glob("*/*")}
        replace_folder(aside, real_path(folder), drawn, lambda name: name in splits)
    return folder
