"""Copies within one set of images, cropped ones included. This tries many windows, so only the deep check does it."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product, repeat
from math import inf

import numpy as np

from burnish import console
from burnish.readers.copies import DECODED_SIDE, Difference, are_faint, close_pairs, difference, signatures
from burnish.readers.images import open_image
from burnish.readers.intensity import PER_IMAGE, Bands, Intensity

_SIDE = 32
_THREADS = 8
_LEAST_COSINE, _CANDIDATES = 0.6, 2
_STEPS, _NUDGE, _LARGEST_CUT = 5, 0.005, 0.3
# Each is the least cosine of two aligned signatures, and the most that the pixels may then differ.
_RULES = ((0.8, Difference(detail=0.75, light=32, colour=16, tone=64)),)
# The less that is left of a faint pattern, the better the colours must agree.
_RULES_FOR_FAINT = (
    *_RULES,
    (0.8, Difference(detail=inf, light=12, colour=8, tone=64)),
    (0.7, Difference(detail=inf, light=8, colour=5, tone=64)),
    (0.6, Difference(detail=inf, light=4, colour=3, tone=1)),
)


def _boxes() -> list[np.ndarray]:
    """(left, right, top, bottom): the whole, and crops of up to a fifth, from both sides or from one."""
    windows = {
        kept: [(start, start + kept) for start in np.linspace(0, 1 - kept, places)]
        for kept, places in ((1.0, 1), (0.9, 3), (0.8, 3))
    }
    shares = ((1.0, 1.0), (0.9, 0.9), (0.9, 1.0), (1.0, 0.9), (0.8, 0.8))
    return [np.array([*x, *y]) for across, down in shares for x, y in product(windows[across], windows[down])]


def find_cropped_copies(paths: Sequence[str], bands: Bands = None) -> list[tuple[int, int]]:
    """Pairs of positions in `paths`, where the second shows the first or most of it."""
    intensity = Intensity(PER_IMAGE.range, bands)
    with ThreadPoolExecutor(_THREADS) as pool, console.progress("Sketching images", len(paths)) as advance:
        squares = np.empty((len(paths), _SIDE, _SIDE), np.float32)
        for at, square in enumerate(pool.map(_square, paths, repeat(intensity))):
            squares[at] = square
            advance(1)
    wholes, pairs = signatures(squares), []
    candidates = _candidates(squares, wholes)
    with console.progress("Comparing similar images", len(candidates)) as advance:
        for (source, part), start in candidates.items():
            box, cosine = _aligned(squares[source], wholes[part], start)
            rules = _RULES_FOR_FAINT if are_faint(squares[source], squares[part]) else _RULES
            limits = [limit for least, limit in rules if cosine >= least]
            if limits and any(map(_difference(paths[source], paths[part], box, intensity).within, limits)):
                pairs.append((source, part))
            advance(1)
    return pairs


def _square(path: str, intensity: Intensity) -> np.ndarray:
    return np.asarray(open_image(path, 2 * _SIDE, intensity).convert("F").resize((_SIDE, _SIDE)))


def _signatures(squares: np.ndarray, box: np.ndarray) -> np.ndarray:
    return signatures(squares, (box[0], box[1]), (box[2], box[3]))


def _candidates(squares: np.ndarray, wholes: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """For each image, the few others that it may be a part of, each with the box that fits best."""
    boxes = _boxes()
    best: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)
    with console.progress("Seeking copies", len(boxes)) as advance:
        for number, box in enumerate(boxes):
            for part, source, cosine in close_pairs(wholes, _signatures(squares, box), _LEAST_COSINE, _CANDIDATES + 1):
                if source != part:
                    sources = best[part]
                    sources[source] = max(sources.get(source, (0, 0)), (cosine, number))
                    if len(sources) > _CANDIDATES:
                        del sources[min(sources, key=sources.__getitem__)]
            advance(1)
    return {(source, part): boxes[number] for part in best for source, (_, number) in best[part].items()}


def _aligned(square: np.ndarray, wanted: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, float]:
    """The box in `square` whose signature is nearest to `wanted`, by Gauss-Newton steps, and their cosine."""
    inwards = _NUDGE * np.diag([1, -1, 1, -1])
    lowest = np.array([0, 1 - _LARGEST_CUT] * 2)
    found = _signatures(square[None], box)[0]
    for _ in range(_STEPS):
        slopes = np.stack([_signatures(square[None], box + nudge)[0] - found for nudge in inwards], axis=1)
        moved = np.clip(
            box + np.linalg.lstsq(slopes, wanted - found, rcond=None)[0] @ inwards, lowest, lowest + _LARGEST_CUT
        )
        there = _signatures(square[None], moved)[0]
        if there @ wanted < found @ wanted + 1e-4:
            break
        box, found = moved, there
    return box, float(found @ wanted)


def _difference(source: str, part: str, box: np.ndarray, intensity: Intensity) -> Difference:
    whole = open_image(source, DECODED_SIDE, intensity)
    left, right, top, bottom = np.clip(box, 0, 1) * np.repeat(whole.size, 2)
    cropped = whole.resize(whole.size, box=(left, top, right, bottom))
    return difference(cropped, open_image(part, DECODED_SIDE, intensity))
