"""Where steps come from. A recipe's are a function of the step number; see `user_loader` for a user's."""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from burnish import console, distributed
from burnish.engine import rng
from burnish.engine.stage import Batches, Stage
from burnish.errors import BurnishError, MachineError
from burnish.hardware import Machine

_MOST_WORKERS = 8


class StepData(NamedTuple):
    micro_batches: list[Any]
    samples: int
    """Over all ranks."""
    stand_ins: int = 0
    """How many of the last micro-batches are repeats, there only so that all ranks make the same passes."""
    counts: list[int] | None = None
    """The task's count for each of the others, where the source has already asked for it."""


class DataSource(ABC):
    advice: str
    """What to try when the loop waits for this source."""

    @abstractmethod
    def epoch_length(self, step: int, position: int) -> int | None:
        """The steps of the present epoch, if they are known. `position` of them are done."""

    @abstractmethod
    def epoch(self, step: int, position: int) -> Iterator[StepData]:
        """The rest of the present epoch."""

    @abstractmethod
    def in_smaller_pieces(self, step: int) -> StepData:
        """The same step again after memory ran out, or an error that says what to change."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class StageData(DataSource):
    advice = "Raise train.workers, or keep the data on a faster disk."

    def __init__(self, stage: Stage, machine: Machine) -> None:
        self.stage, self.machine = stage, machine
        self.micro_batch_size = stage.train.micro_batch_size
        self._loaded: Iterator[Any] | None = None

    def epoch_length(self, step: int, position: int) -> int:
        return min(self.stage.batches.steps_per_epoch, self.stage.steps - step + position)

    def epoch(self, step: int, position: int) -> Iterator[StepData]:
        for next_step in range(step, step + self.epoch_length(step, position) - position):
            if self._loaded is None:
                self._loaded = iter(self._loader(next_step))
            data = next(self._loaded)
            if isinstance(data, BurnishError):
                raise data
            yield data

    def in_smaller_pieces(self, step: int) -> StepData:
        task, share = self.stage.task, -(-self.stage.batches.size(step) // self.machine.world_size)
        size = min(self.micro_batch_size or share, share)
        place = f"{self.machine.device} ran out of memory with a micro-batch of {size}"
        if size > 1 and self.machine.world_size > 1:
            raise MachineError(
                f"{place}, on rank {self.machine.rank}. Resume with --train.micro_batch_size {-(-size // 2)}, "
                "--parallel.activation_checkpointing full or --parallel.strategy fsdp."
            )
        if size == 1:
            raise MachineError(f"{place}. Choose a smaller model or shorter inputs, or a device with more memory.")
        normalises = any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in task.modules())
        if normalises or not task.splits_exactly:
            raise MachineError(
                f"{place}, and halving it would change what this model learns. "
                "Start a run with a smaller train.batch_size or train.micro_batch_size."
            )
        self.micro_batch_size = -(-size // 2)
        console.warn(
            f"Step {step + 1} of {self.stage.name} ran out of memory, so the micro-batch is halved to "
            f"{self.micro_batch_size}. The update stays the same."
        )
        self.close()
        return self._steps().load(step)

    def state_dict(self) -> dict[str, Any]:
        halved = self.micro_batch_size != self.stage.train.micro_batch_size
        return {"micro_batch_size": self.micro_batch_size} if halved else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if halved := state.get("micro_batch_size"):  # the run may have been resumed with a still smaller one
            self.micro_batch_size = min(halved, self.micro_batch_size or halved)

    def probe_batch(self) -> Any:
        """The stage's own, or else one micro-batch of its first step."""
        stage = self.stage
        if stage.probe_batch is not None:
            return stage.probe_batch
        size = -(-stage.batches.size(0) // self.machine.world_size)
        with rng.preserved(self.machine.device):
            return stage.batches.load(0, 0, min(size, stage.train.micro_batch_size or size))

    def close(self) -> None:
        """Workers end with their iterator."""
        self._loaded = None

    def _steps(self) -> "_Steps":
        return _Steps(self.stage.batches, self.micro_batch_size, self.machine.rank, self.machine.world_size)

    def _loader(self, first_step: int) -> DataLoader[Any]:
        workers = self.stage.train.workers
        if workers is None:  # on a CPU, the model's own threads already have every core
            cores = (os.cpu_count() or 1) // distributed.world().local_size
            workers = 0 if self.machine.device.type == "cpu" else min(_MOST_WORKERS, max(1, cores // 2))
        return DataLoader(
            self._steps(),
            batch_size=None,
            sampler=range(first_step, self.stage.steps),
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=ignore_signals,
            pin_memory=self.machine.device.type == "cuda",
            generator=torch.Generator(),  # or starting the loader would draw from the generator that dropout uses
        )


class _Steps(Dataset[Any]):
    def __init__(self, batches: Batches, micro_batch_size: int | None, rank: int, world_size: int) -> None:
        self.batches, self.micro_batch_size, self.rank, self.world_size = batches, micro_batch_size, rank, world_size

    def load(self, step: int) -> StepData:
        """This rank's share of the global batch, in micro-batches of nearly equal size."""
        samples = self.batches.size(step)
        start, stop = (samples * rank // self.world_size for rank in (self.rank, self.rank + 1))
        largest_share = -(-samples // self.world_size)
        passes = -(-largest_share // (self.micro_batch_size or largest_share))
        pieces = min(passes, stop - start)
        cuts = [start + (stop - start) * piece // max(pieces, 1) for piece in range(pieces + 1)]
        own = [self.batches.load(step, low, high) for low, high in pairwise(cuts)]
        stand_ins = [own[-1] if own else self.batches.load(step, 0, 1) for _ in range(passes - pieces)]
        return StepData(own + stand_ins, samples, len(stand_ins))

    def __getitem__(self, step: int) -> StepData | BurnishError:
        try:
            return self.load(step)
        except BurnishError as error:  # raised in a worker, it would come back wrapped in a traceback
            return error


def _unchanged(data: Any) -> Any:
    return data


def ignore_signals(_worker: int) -> None:
    """A terminal or a scheduler signals every process. The main one decides when to stop."""
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_IGN)
