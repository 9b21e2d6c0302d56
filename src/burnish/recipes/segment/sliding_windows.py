"""An image of any size as overlapping windows, and their logits as one map of classes. This file ships in releases."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

CELLS = 8
"""The logits along a patch's side."""

_OVERLAP = 0.25
_VALUES_AT_ONCE = 1 << 22


def scaled_size(size: Sequence[int], scale: float, patch: int) -> tuple[int, int]:
    """An image's two sides after scaling, each rounded to whole patches."""
    first, second = (patch * max(1, round(side * scale / patch)) for side in size)
    return first, second


def scaled(picture: Image.Image, scale: float, patch: int) -> Image.Image:
    return picture.resize(scaled_size(picture.size, scale, patch), Image.Resampling.BICUBIC)


def corners(grid: Sequence[int], window: Sequence[int]) -> list[tuple[int, ...]]:
    """The top and the left of each window, row by row. All sizes and places are in patches."""

    def starts(length: int, side: int) -> list[int]:
        steps = math.ceil((length - side) / max(1, side - math.ceil(_OVERLAP * side)))
        return [(length - side) * step // steps for step in range(steps + 1)] if steps > 0 else [0]

    return list(product(*map(starts, grid, window)))


def cut(pixels: Tensor, corner: Sequence[int], window: Sequence[int], patch: int, fill: float = 0) -> Tensor:
    """One window of (..., height, width). Where the image is smaller, the rest is filled."""
    (top, left), (height, width) = ([patch * count for count in pair] for pair in (corner, window))
    part = pixels[..., top : top + height, left : left + width]
    return functional.pad(part, (0, width - part.shape[-1], 0, height - part.shape[-2]), value=fill)


def blended_bands(windows: Iterator[Tensor], grid: Sequence[int], window: Sequence[int]) -> Iterator[Tensor]:
    """An image's (classes, height, width) logits in bands, from the top, from as many of `windows` as it has corners.

    A window's weight falls to nothing at its edges, so no seam shows where it ends.
    """
    tops, lefts = (sorted(set(starts)) for starts in zip(*corners(grid, window)))
    sums = unfinished = torch.empty(0)
    for top, next_top in zip(tops, [*tops[1:], grid[0]]):
        for left in lefts:
            logits = next(windows)
            if left == 0:  # after the classes comes the sum of the weights
                shape = len(logits) + 1, CELLS * window[0], CELLS * max(grid[1], window[1])
                sums = logits.new_zeros(shape, dtype=torch.promote_types(logits.dtype, torch.float32))
            down, across = (_tent(length).to(sums) for length in logits.shape[1:])
            weight, columns = down[:, None] * across, slice(CELLS * left, CELLS * left + len(across))
            sums[:-1, :, columns] += weight * logits
            sums[-1, :, columns] += weight
        if top:
            sums[:, : unfinished.shape[1]] += unfinished
        finished, unfinished = sums.tensor_split([CELLS * (next_top - top)], dim=1)
        yield (finished[:-1] / finished[-1])[:, :, : CELLS * grid[1]]


def blended(windows: Iterator[Tensor], grid: Sequence[int], window: Sequence[int]) -> Tensor:
    """Those bands as one tensor."""
    whole, row = torch.empty(0), 0
    for band in blended_bands(windows, grid, window):
        if row == 0:
            whole = band.new_empty(len(band), CELLS * grid[0], band.shape[2])
        whole[:, row : row + band.shape[1]] = band
        row += band.shape[1]
    return whole


def _tent(length: int) -> Tensor:
    centres = torch.arange(length) + 0.5
    return torch.minimum(centres, length - centres)


def classes_at(bands: Iterable[Tensor], rows: int, size: Sequence[int]) -> Tensor:
    """The likeliest class at each pixel of a (height, width), in uint8, from logits of so many rows in all.

    They are enlarged bilinearly, a few rows at a time, so that memory grows with neither the height nor the classes.
    """
    height, width = size
    source = ((torch.arange(height, dtype=torch.float64) + 0.5) * rows / height - 0.5).clamp(0, rows - 1)
    above, below = source.floor().long(), source.ceil().long()
    parts, held, seen = list[Tensor](), None, 0
    for band in bands:
        held = band if held is None else torch.cat([held[:, -1:], band], dim=1)
        ready = ((below >= seen) & (below < seen + band.shape[1])).nonzero()[:, 0]
        seen += band.shape[1]
        first = seen - held.shape[1]
        for some in ready.split(max(1, _VALUES_AT_ONCE // (len(band) * width))) if len(ready) else ():
            upper, lower = (held[:, side[some] - first].float() for side in (above, below))
            mixed = upper.lerp(lower, (source - above)[some, None].to(upper.dtype).to(upper.device))
            enlarged = functional.interpolate(mixed[None], (len(some), width), mode="bilinear")[0]
            parts.append(enlarged.max(dim=0).indices.to(torch.uint8))
    return torch.cat(parts)
