"""Telling a resized, recompressed or slightly brightened copy from an image that is merely similar, without a model.

Sketches propose pairs, and the pixels of the two files decide.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from burnish import console
from burnish.readers.images import UnreadableImage, open_image
from burnish.readers.intensity import PER_IMAGE, Bands, Intensity
from burnish.readers.survey import SKETCH_SIDE, ImageFacts

SMALLEST_SIDE = 16
DECODED_SIDE = 256
_FREQUENCIES = 8
_LEAST_COSINE, _LEAST_FAINT_COSINE, _CANDIDATES = 0.9, 0.8, 3
_FAINT = 5  # the standard deviation of grey levels
_BLOCK = 1 << 22  # cosines held at a time
_COMPARED_SIDE = 64
_LOSSLESS = (".png", ".bmp", ".gif", ".ppm", ".pgm")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_NEARLY_WHITE = 235
_GROUND_SHARE = 0.1

Window = tuple[float, float]
"""Where a part of an image starts and ends along one side, from 0 to 1."""
WHOLE = (0.0, 1.0)


class Difference(NamedTuple):
    """What is left between two pictures at one size and brightness."""

    detail: float
    """The edges that they do not share, as a share of those that they have. Unrelated pictures reach 1.4."""
    light: float
    """The largest difference in one place, in grey levels."""
    colour: float
    """The same for colour, over larger places, since JPEG blurs it."""
    tone: float
    """How far the brightness had to be changed, in grey levels on average."""

    def within(self, limits: "Difference") -> bool:
        return all(value <= limit for value, limit in zip(self, limits))


_AFTER_RESAMPLING = Difference(detail=0.55, light=24, colour=14, tone=48)
_FAINT_AFTER_RESAMPLING = Difference(detail=1.1, light=12, colour=8, tone=48)
_BRIGHTENED_ONLY = Difference(detail=0.1, light=2, colour=1, tone=48)


def find_copies(
    images: Sequence[str], among: Sequence[str], facts: Mapping[str, ImageFacts], bands: Bands = None
) -> dict[str, str]:
    """Those of `images` that show the same as one of `among`, each with that one."""
    images, among = ([path for path in side if _is_judged(facts[path])] for side in (images, among))
    if not images or not among:
        return {}
    ours, theirs = (_sketches(side, facts) for side in (images, among))
    pairs = []
    for row, column, cosine in close_pairs(signatures(ours), signatures(theirs), _LEAST_FAINT_COSINE, _CANDIDATES):
        limits = [_AFTER_RESAMPLING] * (cosine >= _LEAST_COSINE)
        if limits := limits + [_FAINT_AFTER_RESAMPLING] * are_faint(ours[row], theirs[column]):
            pairs.append((images[row], among[column], limits))
    copies: dict[str, str] = {}
    with console.progress("Comparing similar images", len(pairs)) as advance:
        for path, other, limits in pairs:
            if path not in copies and _is_copy(path, other, limits, bands):
                copies[path] = other
            advance(1)
    return copies


def are_faint(*squares: np.ndarray) -> bool:
    """Compression wipes the edges out of such pictures, as of water, and leaves only some of their broad pattern."""
    return all(square.std() < _FAINT for square in squares)


def _is_judged(image: ImageFacts) -> bool:
    return min(image.width, image.height) >= SMALLEST_SIDE


def _sketches(paths: Sequence[str], facts: Mapping[str, ImageFacts]) -> np.ndarray:
    return np.frombuffer(b"".join(facts[path].sketch for path in paths), np.uint8).reshape(-1, SKETCH_SIDE, SKETCH_SIDE)


def _is_copy(path: str, other: str, limits: list[Difference], bands: Bands) -> bool:
    try:
        first, second = (open_image(each, DECODED_SIDE, Intensity(PER_IMAGE.range, bands)) for each in (path, other))
    except UnreadableImage:  # gone since it was checked
        return False
    # Drawings may differ by little, so two files get no allowance for what cannot have happened to them.
    is_exact = first.size == second.size and all(name.lower().endswith(_LOSSLESS) for name in (path, other))
    is_exact = is_exact and _is_drawn(first) and _is_drawn(second)
    return any(map(difference(first, second).within, [_BRIGHTENED_ONLY] if is_exact else limits))


def _is_drawn(picture: Image.Image) -> bool:
    """It has a ground of one colour. A photo may have been through JPEG, whatever it is stored as now."""
    some = picture.resize((_COMPARED_SIDE,) * 2, Image.Resampling.NEAREST)
    return max(count for count, _ in some.getcolors(_COMPARED_SIDE**2) or ()) >= _GROUND_SHARE * _COMPARED_SIDE**2


def signatures(squares: np.ndarray, across: Window = WHOLE, down: Window = WHOLE) -> np.ndarray:
    """Unit vectors of the low frequencies of grey squares, or of a window in each. A flat square gets zeros.

    Each is weighted by its frequency, or all pictures of one thing on one background would agree.
    """
    side, steps = squares.shape[1], np.arange(_FREQUENCIES)
    rows, columns = _cosine_basis(side, down), _cosine_basis(side, across)
    parts = np.array_split(squares, 1 + squares.size // _BLOCK)
    spectra = np.concatenate([rows @ part @ columns.T for part in parts])
    spectra *= np.hypot(steps[:, None], steps)
    vectors = spectra.reshape(len(squares), -1)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors /= np.where(lengths > 0.05, lengths, np.inf)
    return vectors


def _cosine_basis(side: int, window: Window) -> np.ndarray:
    """(frequencies, side): the mean of each cosine over each pixel."""
    edges = np.clip((np.arange(side + 1) / side - window[0]) / (window[1] - window[0]), 0, 1)
    integrals = edges * np.sinc(np.arange(_FREQUENCIES)[:, None] * edges)
    return np.diff(integrals, axis=1).astype(np.float32)


def close_pairs(queries: np.ndarray, bank: np.ndarray, least: float, most: int) -> Iterator[tuple[int, int, float]]:
    """For each query, the rows of its `most` nearest in `bank` with their cosines, if these reach `least`."""
    step = max(1, _BLOCK // len(bank))
    for start in range(0, len(queries), step):
        cosines = queries[start : start + step] @ bank.T
        for row in np.flatnonzero(cosines.max(axis=1) >= least).tolist():
            close = np.flatnonzero(cosines[row] >= least)
            for column in close[np.argsort(-cosines[row, close], kind="stable")[:most]].tolist():
                yield start + row, column, float(cosines[row, column])


def difference(first: Image.Image, second: Image.Image) -> Difference:
    """They are compared at half the size of the smaller, where little is left of resampling and compression."""
    width, height = (max(4, min(_COMPARED_SIDE, min(sides) // 2)) for sides in zip(first.size, second.size))

    def reduced(picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize((width, height)), np.float32)

    darker, brighter = reduced(first), reduced(second)
    if darker.mean() > brighter.mean():
        first, darker, brighter = second, brighter, darker
    tone = float(brighter.mean() - darker.mean())
    # At full size, so that highlights are lost where the brighter one has lost them.
    matched = reduced(first.point(3 * _tone_curve(darker, brighter)))
    residual = brighter - matched
    light = residual @ _LUMA
    colour = (residual - light[..., None])[: height // 4 * 4, : width // 4 * 4]
    colour = colour.reshape(height // 4, 4, width // 4, 4, 3).mean(axis=(1, 3))
    edges = min(_edges(brighter @ _LUMA), _edges(matched @ _LUMA))
    return Difference(_edges(light) / edges if edges else np.inf, np.abs(light).max(), np.abs(colour).max(), tone)


def _tone_curve(darker: np.ndarray, brighter: np.ndarray) -> list[int]:
    """One gentle line for all three colours, fitted where nothing is burnt out."""
    is_usable = brighter < max(_NEARLY_WHITE, brighter.min() + 1)
    before, after = darker[is_usable], brighter[is_usable]
    gain = np.clip((after.std() + 1) / (before.std() + 1), 0.75, 1.4)
    levels = (np.arange(256) - before.mean()) * gain + after.mean()
    return list(np.rint(levels).clip(0, 255).astype(int))


def _edges(grey: np.ndarray) -> float:
    return float(np.sqrt(sum(np.square(np.diff(grey, axis=axis)).sum() for axis in (0, 1))))
