"""The order of a stream's rows: a pure function of the seed, like `EpochOrder`, that opens few parts at a time."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np

from burnish.data.order import EpochOrder, generator
from burnish.readers.stream import Stream


class WindowOrder(EpochOrder):
    """Each epoch shuffles the parts, and then the rows within each window of as many parts as may be open together."""

    def __init__(self, stream: Stream, batch_size: int, seed: int, *, even: bool = False) -> None:
        super().__init__(len(stream), batch_size, seed, even=even)
        self._rows = [part.rows for part in stream.parts]
        self._bytes, self._most_bytes = [part.bytes for part in stream.parts], stream.open_bytes
        self._starts = [0, *accumulate(self._rows)]
        self._windows: tuple[int, list[list[int]], list[int]] = (-1, [], [])
        self._shuffled: tuple[tuple[int, int], np.ndarray] = ((-1, -1), np.empty(0))

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        start, stop = self._first_of(position), self._first_of(position + 1)
        windows, firsts = self._windows_of(epoch)
        pieces = []
        while start < stop:
            at = bisect_right(firsts, start) - 1
            if self._shuffled[0] != (epoch, at):
                rows = np.concatenate([np.arange(self._starts[part], self._starts[part + 1]) for part in windows[at]])
                self._shuffled = ((epoch, at), generator(self.seed, "window", epoch, at).permutation(rows))
            pieces.append(self._shuffled[1][start - firsts[at] : stop - firsts[at]])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def _first_of(self, position: int) -> int:
        if self.even:
            return self.samples * position // self.steps_per_epoch
        return min(self.samples, self.batch_size * position)

    def _windows_of(self, epoch: int) -> tuple[list[list[int]], list[int]]:
        """Each window's parts, and its first place in the epoch."""
        if self._windows[0] != epoch:
            windows, held = list[list[int]](), 0
            for part in generator(self.seed, "parts", epoch).permutation(len(self._rows)).tolist():
                held += self._bytes[part]
                if not windows or held > self._most_bytes:
                    windows.append([])
                    held = self._bytes[part]
                windows[-1].append(part)
            sizes = (sum(self._rows[part] for part in window) for window in windows)
            self._windows = (epoch, windows, [0, *accumulate(sizes)])
        return self._windows[1:]
