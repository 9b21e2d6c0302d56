"""Each rank's part of a user's loader, whose batches are global. All ranks get the same number of batches."""

import copy
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from burnish import console, distributed
from burnish.engine.feeds import ignore_signals
from burnish.engine.nested import tensors_in
from burnish.errors import InputError

_BATCHES_SENT_TOGETHER = 256
_END = object()


class Share(NamedTuple):
    batch: Any
    is_own: bool
    """False for a stand-in, which a rank runs when a batch has no sample left for it."""


class LoaderShares:
    def __init__(self, count: Callable[[Any], int]) -> None:
        self._count = count
        self._copies: deque[tuple[Any, DataLoader[Any]]] = deque(maxlen=2)  # so that persistent workers persist
        self._has_told = False

    def batches(self, loader: Any, epoch: int | None = None) -> Iterator[Share]:
        if distributed.world().size == 1:
            return map(Share, loader, repeat(True))
        own = self.loader(loader)
        if isinstance(indices := getattr(own, "batch_sampler", None), _IndexShares):
            return (Share(batch, indices.are_own.popleft()) for batch in own)
        knows_its_rank = False
        for sampler in _samplers_of_one_rank(loader):
            knows_its_rank = True
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return self._of_any_iterable(iter(own), knows_its_rank)

    def loader(self, given: Any) -> Any:
        """For a DataLoader, a copy that loads only this rank's samples where it can."""
        if distributed.world().size == 1 or not isinstance(given, DataLoader):
            return given
        if (own := next((own for original, own in self._copies if original is given), None)) is None:
            own = copy.copy(given)
            vars(own).update(_iterator=None, worker_init_fn=partial(_start_worker, given.worker_init_fn))
            has_indices = given.batch_sampler is not None and not isinstance(given.dataset, IterableDataset)
            if has_indices and not _samplers_of_one_rank(given):
                vars(own)["batch_sampler"] = _IndexShares(given.batch_sampler)
            self._copies.append((given, own))
        return own

    def _of_any_iterable(self, batches: Iterator[Any], knows_its_rank: bool) -> Iterator[Share]:
        """Batches that are the same on all ranks are cut. Batches that differ are taken as each rank's own."""
        first = next(batches, _END)
        seen = distributed.all_gather(None if first is _END else _digest(first))
        if None in seen and any(seen):
            raise InputError(f"The loader gives rank {seen.index(None)} no batch. Give every rank some of the data.")
        are_global = len(set(seen)) == 1 and not knows_its_rank
        if not (are_global or knows_its_rank or self._has_told):
            self._has_told = True
            console.say("The loader gives each rank other batches, so a step trains on one batch from every rank.")
        for batch in chain([first], batches, repeat(_END)):
            if not distributed.largest(batch is not _END)[0]:
                return
            yield Share(first, False) if batch is _END else self._cut(batch) if are_global else Share(batch, True)

    def _cut(self, batch: Any) -> Share:
        samples = self._count(batch)
        if any(len(tensor) != samples for tensor in tensors_in(batch) if tensor.ndim):
            raise InputError(
                f"A batch of {samples} cannot be divided among the ranks, since not all its tensors have {samples} "
                "rows. Pass a DataLoader over a data set with indices, or give each rank its own batches."
            )
        rows = _own_rows(samples)
        return Share(_rows_of(batch, rows, samples), True) if rows.start < rows.stop else Share(batch, False)


class _IndexShares:
    """The first rank draws each batch's indices, exactly as one process would, and every rank loads its part."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self.are_own: deque[bool] = deque()

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        self.are_own.clear()
        drawn = iter(self._batch_sampler if distributed.world().rank == 0 else ())
        while some := distributed.broadcast([list(indices) for indices in islice(drawn, _BATCHES_SENT_TOGETHER)]):
            for indices in some:
                own = indices[_own_rows(len(indices))]
                self.are_own.append(bool(own))
                yield own or indices


def _own_rows(samples: int) -> slice:
    world = distributed.world()
    return slice(*(samples * rank // world.size for rank in (world.rank, world.rank + 1)))


def _rows_of(value: Any, rows: slice, samples: int) -> Any:
    if isinstance(value, Tensor):
        return value[rows] if value.ndim else value
    if isinstance(value, Mapping):
        return {key: _rows_of(item, rows, samples) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) == samples and next(tensors_in(value), None) is None:
        return value[rows]
    items = [_rows_of(item, rows, samples) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _samplers_of_one_rank(loader: Any) -> list[Any]:
    """`DistributedSampler`, and the others that follow its convention."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    return [sampler for sampler in samplers if hasattr(sampler, "num_replicas")]


def _digest(batch: Any) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided:
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    ignore_signals(worker)
    if own_start:
        own_start(worker)
