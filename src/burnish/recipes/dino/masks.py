"""iBOT's masks: which of a step's crops are masked, how much, and in what shape."""

import math

import numpy as np

_SMALLEST_BLOCK = 4
_NARROWEST_ASPECT = 0.3
_TRIES = 10


def hidden_counts(
    crops: int, patches: int, probability: float, ratio: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    """How many patches each crop hides. The masked crops' shares rise evenly through `ratio`; the others hide none."""
    masked = int(crops * probability)
    counts = np.zeros(crops, dtype=np.int64)
    counts[:masked] = patches * np.linspace(*ratio, masked + 1)[1:] + 1e-9
    return random.permutation(counts)


def block_mask(side: int, count: int, random: np.random.Generator) -> np.ndarray:
    """(side * side,) with exactly `count` patches hidden: rectangles while they fit, then single patches."""
    mask = np.zeros((side, side), dtype=bool)
    failures = 0
    while (needed := count - int(mask.sum())) and failures < _TRIES:
        most = min(needed, side * side // 2)
        area = random.uniform(min(_SMALLEST_BLOCK, most), most)
        aspect = _NARROWEST_ASPECT ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if rows < side and columns < side:
            top, left = random.integers(side - rows + 1), random.integers(side - columns + 1)
            block = mask[top : top + rows, left : left + columns]
            if 0 < block.size - block.sum() <= most:
                block[:], failures = True, 0
    flat = mask.reshape(-1)
    flat[random.choice(np.flatnonzero(~flat), needed, replace=False)] = True
    return flat
