"""Which samples a step sees, and the random draws that go with them: all pure functions of the seed."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from burnish.readers.stream import Stream

_BATCHES_SORTED_TOGETHER = 32


def derive_seed(*parts: int | str) -> int:
    """Hashed, not packed: torch's CPU generator keeps only 32 bits of a seed."""
    return int.from_bytes(hashlib.blake2b(repr(tuple(map(str, parts))).encode(), digest_size=4).digest(), "little")


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(list(hashlib.blake2b(repr(tuple(map(str, parts))).encode(), digest_size=16).digest()))


class EpochOrder:
    """Each epoch visits every sample once, in an order keyed by (seed, epoch).

    With `lengths`, a batch holds samples of like length, longest first. With `even`, an epoch's batches differ in size
    by one at most, so that a loss which compares samples never meets a leftover batch of one.
    """

    def __init__(
        self, samples: int, batch_size: int, seed: int, *, lengths: Sequence[int] | None = None, even: bool = False
    ) -> None:
        self.samples, self.batch_size, self.seed, self.even = samples, batch_size, seed, even
        self.lengths = None if lengths is None else np.asarray(lengths)
        self.steps_per_epoch = -(-samples // batch_size)
        if even and batch_size > 1:
            self.steps_per_epoch = max(1, min(self.steps_per_epoch, samples // 2))
        self._cached: tuple[int, list[np.ndarray]] = (-1, [])

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._cached[0] != epoch:
            self._cached = (epoch, self._batches(epoch))
        return self._cached[1][position]

    def _batches(self, epoch: int) -> list[np.ndarray]:
        random = generator(self.seed, "order", epoch)
        order = random.permutation(self.samples)
        if self.lengths is not None:
            pool = self.batch_size * _BATCHES_SORTED_TOGETHER
            order = order[np.lexsort((-self.lengths[order], np.arange(self.samples) // pool))]
        cuts = self.steps_per_epoch if self.even else list(range(self.batch_size, self.samples, self.batch_size))
        batches = np.array_split(order, cuts)
        if self.lengths is not None:
            batches = [batches[position] for position in random.permutation(len(batches))]
        return batches


class OrderedBatches:
    """The base of a stage's batches. A subclass sets `order`, and adds `load`."""

    order: EpochOrder

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def size(self, step: int) -> int:
        return len(self.order.indices(step))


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
