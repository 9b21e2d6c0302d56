"""Which samples a step sees, and the random draws that go with them: all pure functions of the seed."""

import hashlib
from collections.abc import Sequence

import numpy as np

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
