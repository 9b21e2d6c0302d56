"""A user's loader as a feed. It cannot start in the middle, so resuming replays the epoch's start and skips ahead."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from burnish import distributed
from burnish.engine import rng
from burnish.engine.feeds import Feed, StepData
from burnish.engine.loader_shares import LoaderShares
from burnish.engine.task import Task
from burnish.errors import InputError, MachineError


def length_of(collection: Any) -> int | None:
    try:
        return len(collection)
    except (TypeError, RuntimeError):  # an iterable data set may refuse in either way
        return None


class LoaderFeed(Feed):
    advice = "Give the DataLoader more workers (num_workers), or prepare the samples once beforehand."

    def __init__(self, task: Task, accumulate: int, device: torch.device) -> None:
        self.task, self.accumulate, self.device = task, accumulate, device
        self.loader: Iterable[Any] = ()
        self._epoch_start: dict[str, Any] = {}
        self._last_size = 0
        self._shares = LoaderShares(task.count)
        self._in_use: dict[str, Any] = {}
        self._resumed: dict[str, list[torch.Tensor]] = {}
        """The state of each loader's own generators, until that loader is handed over again."""

    def take_up(self, role: str, loader: Any) -> None:
        """Call before iterating over a loader. `role` tells training from validation."""
        if role in self._resumed:
            if getattr(loader, "persistent_workers", False):
                # Starting workers draws a seed, which the unbroken run did only in its first epoch.
                with rng.preserved(self.device):
                    iter(self._shares.loader(loader))
            _set_states(loader, self._resumed.pop(role))
        self._in_use[role] = loader

    def validation_batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """This rank's part of them."""
        self.take_up("validation", loader)
        return (batch for batch, is_own in self._shares.batches(loader) if is_own)

    def epoch_length(self, step: int, position: int) -> int | None:
        lengths = distributed.all_gather(length_of(self.loader))
        batches = lengths[0] if len(set(lengths)) == 1 else None
        return None if batches is None else -(-batches // self.accumulate)

    def epoch(self, step: int, position: int) -> Iterator[StepData]:
        batches = self._replayed(position, is_first_epoch=step == position) if position else self._begun()
        while shares := list(islice(batches, self.accumulate)):
            own = [batch for batch, is_own in shares if is_own]
            stand_ins = [batch for batch, is_own in shares if not is_own]
            sizes = [self.task.count(batch) for batch in own]
            self._last_size, position = max(sizes, default=1), position + 1
            yield StepData(own + stand_ins, distributed.total(sum(sizes))[0], len(stand_ins), sizes)
        if position == 0:
            raise InputError(
                "The training loader gave no batch. Check that its data is not empty, that drop_last leaves a batch, "
                "and that it is not a generator which has been used up."
            )

    def in_smaller_pieces(self, step: int) -> StepData:
        half = f"Give the loader a batch size of {-(-self._last_size // 2)} and pass accumulate={2 * self.accumulate}"
        cure = f"{half}, which keeps the update unless samples interact, as in batch norm."
        raise MachineError(
            f"{self.device} ran out of memory on a batch of {self._last_size}. "
            + (cure if self._last_size > 1 else 'Try precision="bf16", smaller inputs or a smaller model.')
        )

    def state_dict(self) -> dict[str, Any]:
        loaders = {role: _states(loader) for role, loader in self._in_use.items()}
        return {"epoch_start": self._epoch_start, "loaders": loaders | self._resumed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_start, self._resumed, self._in_use = state["epoch_start"], dict(state["loaders"]), {}

    def _begun(self) -> Iterator[Any]:
        self.take_up("training", self.loader)
        self._epoch_start = {
            "generators": rng.capture(self.device),
            "own": _states(self.loader),
            "batches": length_of(self.loader),
            "epoch": self._epoch_start.get("epoch", -1) + 1,
        }
        return self._shares.batches(self.loader, self._epoch_start["epoch"])

    def _replayed(self, position: int, is_first_epoch: bool) -> Iterator[Any]:
        start = self._epoch_start
        if start["batches"] != length_of(self.loader):
            raise InputError(
                f"This run stopped inside an epoch of {start['batches']} batches, and the loader now has "
                f"{length_of(self.loader)}. Give it the same loader, or start a new run."
            )
        if is_first_epoch:
            self._resumed.pop("training", None)
        self.take_up("training", self.loader)
        with rng.preserved(self.device):
            rng.restore(start["generators"], self.device)
            _set_states(self.loader, start["own"])
            batches = self._shares.batches(self.loader, start["epoch"])
            for _ in islice(batches, position * self.accumulate):
                pass
        return batches


def _own_generators(loader: Any) -> list[torch.Generator]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    found = (getattr(holder, "generator", None) for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _states(loader: Any) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _own_generators(loader)]


def _set_states(loader: Any, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_own_generators(loader), states):
        generator.set_state(state)
