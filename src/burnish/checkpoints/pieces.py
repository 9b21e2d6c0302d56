"""A tensor that lies in several files, and the way from stored tensors to those of this process."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.hardware.sharding import fill, is_sharded


class Piece(NamedTuple):
    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[], Tensor]


@dataclass
class Pieces:
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Piece]

    def __getitem__(self, rows: slice) -> Tensor:
        """Only the pieces that hold some of these rows are read."""
        if not self.shape:
            return self.pieces[0].read().clone()
        start, stop, _ = rows.indices(self.shape[0])
        joined = torch.empty(max(0, stop - start), *self.shape[1:], dtype=self.dtype)
        for offsets, sizes, read in self.pieces:
            low, high = max(start, offsets[0]), min(stop, offsets[0] + sizes[0])
            if low < high:
                others = [slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:])]
                joined[(slice(low - start, high - start), *others)] = read()[low - offsets[0] : high - offsets[0]]
        return joined


def in_memory(stored: Any, like: Tensor | None = None) -> Any:
    """A copy that needs no file. If `like` is sharded, so is every tensor of its shape."""
    if isinstance(stored, Tensor | Pieces):
        if like is not None and is_sharded(like) and stored.shape == like.shape:
            return fill(torch.empty_like(like.detach(), dtype=stored.dtype), stored)
        return stored.clone() if isinstance(stored, Tensor) else stored[:]
    if type(stored) is dict:
        return {key: in_memory(held, like) for key, held in stored.items()}
    if type(stored) in (list, tuple):
        return type(stored)(in_memory(held, like) for held in stored)
    return deque((in_memory(held, like) for held in stored), stored.maxlen) if type(stored) is deque else stored
