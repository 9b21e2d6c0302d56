"""Pictures inside the page: thumbnails within a budget, and a backbone's map, patch colours and confusions."""

import base64
import io
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from burnish.errors import BurnishError
from burnish.readers import open_image
from burnish.readers.intensity import PER_IMAGE, Intensity
from burnish.report.examples import Example, ExampleSection

_SIDE = 176
_BUDGET_BYTES = 2_500_000
_COLOURS = 12
_MOST_CLASSES, _MOST_CONFUSIONS = 20, 8


def data_address(image: Image.Image, kind: str = "png", **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def patch_picture(view: dict[str, Any]) -> str:
    return data_address(Image.frombytes("RGB", tuple(view["size"]), base64.b64decode(view["rgb"])))


class Thumbnails:
    """One page's. Each use counts against the budget, since each is written out."""

    def __init__(self, intensity: Intensity = PER_IMAGE) -> None:
        self._intensity = intensity
        self.unreadable: set[str] = set()
        self._made: dict[str, str | None] = {}
        self._left = _BUDGET_BYTES

    def __call__(self, path: str) -> str | None:
        """None for a file that has gone, and once the page is full."""
        if path not in self._made and self._left > 0:
            self._made[path] = self._make(path)
        address = self._made.get(path)
        self._left -= len(address or "")
        return address if self._left >= 0 else None

    def _make(self, path: str) -> str | None:
        try:
            image = open_image(path, _SIDE, self._intensity)
        except BurnishError:
            self.unreadable.add(path)
            return None
        image.thumbnail((_SIDE, _SIDE))
        image.info.clear()  # a report gets passed around, and a photograph's comments need not go with it
        return data_address(image, "jpeg", quality=75)


@dataclass
class Map:
    key: str
    """What colours the points."""
    legend: list[str]
    has_others: bool
    panels: list[list[tuple[float, float, int | None]]]
    """For each shown step, each point's place in percent and its entry in the legend."""


def embedding_maps(work: ExampleSection) -> list[Map]:
    mapped = [[example for example in examples if "point" in example] for examples in work.examples]
    if not mapped or min(map(len, mapped)) < 3:
        return []
    first, *others = (np.array([example["point"] for example in examples]) for examples in mapped)
    places = [_in_percent(points) for points in (first, *(_turned_towards(points, first) for points in others))]
    maps = []
    for key in ("label", "group"):
        counts = Counter(str(example[key]) for example in mapped[0] if example.get(key) is not None)
        if counts or key == "label":
            legend = sorted(name for name, _ in counts.most_common(_COLOURS))
            entries = {name: entry for entry, name in enumerate(legend)}
            colours = [entries.get(str(example.get(key))) if counts else 0 for example in mapped[0]]
            panels = [[(x, y, colour) for (x, y), colour in zip(points.tolist(), colours)] for points in places]
            maps.append(Map(key, legend, None in colours, panels))
    return maps


def _turned_towards(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A map's rotation is arbitrary, and must not look like a change."""
    if points.shape != others.shape:
        return points
    left, _, right = np.linalg.svd(points.T @ others)
    return points @ left @ right


def _in_percent(points: np.ndarray) -> np.ndarray:
    low, high = points.min(0), points.max(0)
    return (50 + 92 * (points - (low + high) / 2) / ((high - low).max() or 1)).round(1)


def patch_pictures(work: ExampleSection) -> list[tuple[str, list[str]]]:
    """Each image's file, and its patches' colours at each shown step, or once where training left them as they were."""
    cases = [case for case in zip(*work.examples) if all("patches" in example for example in case)]
    if all(case[0]["patches"] == case[-1]["patches"] for case in cases):
        cases = [case[:1] for case in cases]
    return [(case[-1]["file"], [patch_picture(example["patches"]) for example in case]) for case in cases[:12]]


class Confusion(NamedTuple):
    classes: list[str]
    counts: list[Counter[tuple[str, str]]]
    """For each shown step, by (label, prediction)."""
    sizes: Counter[str]
    commonest: list[tuple[str, str]]
    left_out: int


def confusion(work: ExampleSection) -> Confusion | None:
    """With many classes, the matrix is of those that are confused most."""
    counts = [Counter(_judged(examples)) for examples in work.examples]
    if not counts or not counts[-1]:
        return None
    mistakes = [pair for pair, _ in counts[-1].most_common() if pair[0] != pair[1]]
    named = dict.fromkeys(name for pairs in (mistakes, *counts) for pair in pairs for name in pair)
    sizes = Counter(label for label, _ in counts[-1].elements())
    left_out = max(0, len(named) - _MOST_CLASSES)
    return Confusion(sorted(list(named)[:_MOST_CLASSES]), counts, sizes, mistakes[:_MOST_CONFUSIONS], left_out)


def _judged(examples: list[Example]) -> list[tuple[str, str]]:
    """Where the task is to find an image, not a class, the class that was predicted is the `vote`."""
    labelled = [each for each in examples if each.get("label") is not None]
    votes = [each["prediction"] if each.get("target") == each["label"] else each.get("vote") for each in labelled]
    return [(str(each["label"]), str(vote)) for each, vote in zip(labelled, votes) if vote is not None]
