"""A stream's training rows by number. Memory holds a line for each part, and the few parts that are open."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from burnish.readers.stream.files import Item, StreamFile
from burnish.readers.stream.index import index_of

_BYTES_A_ROW = 256


class Part(NamedTuple):
    file: StreamFile
    number: int
    rows: int
    """Those to train on."""
    left_out: np.ndarray
    """The others, which are bad or held out, in rising order."""
    stored_bytes: int

    @property
    def bytes(self) -> int:
        return self.stored_bytes + _BYTES_A_ROW * (self.rows + len(self.left_out))


class Stream:
    def __init__(self, parts: list[Part], open_bytes: int) -> None:
        """`open_bytes` is how much is shuffled together, and so what each loader holds. One part may be more."""
        self.open_bytes = open_bytes
        self.parts = [part for part in parts if part.rows]
        self._starts = [0, *accumulate(part.rows for part in self.parts)]
        self._open: dict[int, Callable[[int], Item]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """An `Item`."""
        at = bisect_right(self._starts, index) - 1
        part, row = self.parts[at], index - self._starts[at]
        skipped_before = np.searchsorted(part.left_out - np.arange(len(part.left_out)), row, "right")
        return self._opened(at)(int(row + skipped_before))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": {}}

    def _opened(self, at: int) -> Callable[[int], Item]:
        if at not in self._open:
            part = self.parts[at]
            # The oldest go first, and they belong to rows that have been shuffled and used.
            while self._open and part.bytes + sum(self.parts[other].bytes for other in self._open) > self.open_bytes:
                del self._open[next(iter(self._open))]
            self._open[at] = part.file.open(part.number, lambda: index_of(part.file).places)
        return self._open[at]
