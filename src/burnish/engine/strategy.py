"""A task on the run's devices: in one process, copied to every rank (DDP), or sharded among them (FSDP2)."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from burnish.config.shared import ParallelSettings
from burnish.engine.task import Loss, Task
from burnish.errors import InputError
from burnish.hardware import Machine, sharding
from burnish.hardware.blocks import Forms, recompute_and_compile, room_for_graphs
from burnish.hardware.collectives import copy_from_first
from burnish.hardware.fp8 import use_fp8

Result = TypeVar("Result")


def apply_strategy(task: Task, machine: Machine, settings: ParallelSettings) -> "Strategy":
    """Build the optimizer afterwards, since sharding replaces the parameters."""
    kind = SingleDevice if machine.world_size == 1 else FSDP if machine.shards > 1 else DDP
    strategy = kind(task, machine, settings)
    strategy.make_trainable()
    return strategy


class Strategy(ABC):
    """The task is either trainable, with its blocks sharded, recomputed or compiled, or as plain as it came."""

    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        self.task, self.machine = task, machine
        self.shard_of: dict[nn.Parameter, nn.Parameter] = {}
        """The sharded parameter that stands for each plain one, which is then empty except in evaluation."""
        self._is_plain, self._compiles = False, settings.compile
        self._while_trainable = ExitStack()
        self._move()
        changes = settings.changes_blocks or machine.shards > 1
        self._blocks = task.blocks() if changes else []
        self._forms = Forms(module for root in (task, *self._blocks) if changes for module in root.modules())
        try:
            with self._forms.recording():
                self._change(settings)
        except BaseException:
            self._forms.switch(plain=True)
            raise

    @abstractmethod
    def loss(self, batch: Any, step: int) -> Loss: ...

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """The context of one micro-batch's forward and backward passes."""
        return nullcontext()

    def call(self, work: Callable[[], Result]) -> Result:
        """Run the task's modules where no backward pass follows. Every rank must run the same blocks."""
        return work()

    @contextmanager
    def plain(self) -> Iterator[None]:
        """For evaluation: inside, the task's `evaluated()` part is whole, and the ranks can each go their own way."""
        self.make_plain()
        try:
            yield
        finally:
            self.make_trainable()

    def make_plain(self) -> None:
        self._switch(plain=True)

    def make_trainable(self, *, with_changes: bool = False) -> None:
        """`with_changes` keeps whatever was done to the plain weights."""
        self._switch(plain=False)

    def close(self, *, together: bool = True) -> None:
        """Leave the task plain. After an error the ranks are no longer `together`, and cannot gather anything."""
        if together and not self._is_plain:
            self.make_plain()
        else:
            self._switch(plain=True)

    def _switch(self, *, plain: bool) -> None:
        self._forms.switch(plain=plain)
        self._is_plain = plain
        self._while_trainable.close()
        if self._compiles and not plain:
            self._while_trainable.enter_context(room_for_graphs())

    def _move(self) -> None:
        self.task.to(self.machine.device)

    def _change(self, settings: ParallelSettings) -> None:
        if settings.changes_blocks and not self._blocks:
            raise InputError(
                "parallel.compile, parallel.fp8 and parallel.activation_checkpointing work on a model's blocks, such "
                "as the layers in an nn.ModuleList, and this model trains none. Leave them out."
            )
        if settings.fp8:
            names = {module: name for name, module in self.task.named_modules()}
            use_fp8({names.get(block, f"frozen.blocks.{at}"): block for at, block in enumerate(self._blocks)}, settings)
        recompute_and_compile(self._blocks, settings.activation_checkpointing, compiled=settings.compile)


class SingleDevice(Strategy):
    def loss(self, batch: Any, step: int) -> Loss:
        return self.task(batch, step)


class DDP(Strategy):
    """Every rank holds the whole task, and the gradients are averaged while the backward pass runs."""

    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        super().__init__(task, machine, settings)
        copy_from_first([*task.parameters(), *task.buffers()], machine.device)
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        # A parameter that no rank used keeps no gradient, so the optimizer passes it over as it does in one process.
        # DDP warns on every rank if it finds no such parameter, so it is given one.
        wrapper = TaskWrapper(task)
        wrapper.never_used = nn.Parameter(torch.zeros(1, device=machine.device))
        self._wrapper = DistributedDataParallel(
            wrapper, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True, **own_buffers
        )

    def loss(self, batch: Any, step: int) -> Loss:
        return _loss_through(self._wrapper, self.task, batch, step)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._wrapper.no_sync()

    def make_plain(self) -> None:
        copy_from_first(self.task.buffers(), self.machine.device)  # batch norm's differ, and the first rank's are saved
        super().make_plain()

    def close(self, *, together: bool = True) -> None:
        super().close(together=together)
        del self._wrapper  # its hooks on the parameters go with it


class FSDP(Strategy):
    """Each rank holds some rows of every parameter, of its gradient and of the optimizer's state.

    Each of the task's blocks is gathered only while it runs. All other parameters are gathered for a whole micro-batch.
    """

    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        self._wrapper: Any = TaskWrapper(task)
        super().__init__(task, machine, settings)
        self._pair_parameters()
        for param, whole in task.starting_weights():
            sharding.fill(param, whole)

    def loss(self, batch: Any, step: int) -> Loss:
        with _casts_not_kept():
            return _loss_through(self._wrapper, self.task, batch, step)

    def call(self, work: Callable[[], Result]) -> Result:
        results: list[Result] = []
        try:
            with _casts_not_kept():
                self._wrapper(lambda: results.append(work()))
        except Exception:
            if hasattr(self._wrapper, "reset_iter_state"):
                self._wrapper.reset_iter_state()
            raise
        self._wrapper.reshard()  # only a backward pass would, and an update of the shards would then go unseen
        return results[0]

    def make_plain(self) -> None:
        copy_from_first(self.task.buffers(), self.machine.device)
        super().make_plain()
        with torch.no_grad():
            for param in self.task.evaluated().parameters():
                param.data = self.shard_of[param].full_tensor()  # type: ignore[attr-defined]

    def make_trainable(self, *, with_changes: bool = False) -> None:
        for param in self.task.evaluated().parameters() if self._is_plain else ():
            if with_changes:
                sharding.fill(self.shard_of[param], param)
            param.data = param.new_empty(0)
        super().make_trainable()

    def close(self, *, together: bool = True) -> None:
        super().close(together=together)
        sharding.forget(self._forms.modules)

    def _move(self) -> None:
        """Only buffers: parameters reach the device a block at a time, as they are sharded."""
        if scalar := next((name for name, param in self.task.named_parameters() if not param.ndim), None):
            raise InputError(f"FSDP cannot shard {scalar}, which has no dimension. Give it the shape [1], or use ddp.")
        for module in self.task.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.machine.device))
        copy_from_first([*self.task.parameters(), *self.task.buffers()], self.machine.device)

    def _change(self, settings: ParallelSettings) -> None:
        super()._change(settings)
        device, shards = self.machine.device, self.machine.shards
        for unit in (*self._blocks, self._wrapper):
            plain = [param for param in unit.parameters() if not (sharding.is_sharded(param) or param.is_meta)]
            sharding.shard([unit], device, shards, stay_whole=unit is self._wrapper)
            for param in plain:
                param.data, param.grad = param.new_empty(0), None
        if not self.task.uses_every_parameter and hasattr(self._wrapper, "set_reduce_scatter_unused_params"):
            self._wrapper.set_reduce_scatter_unused_params(True)

    def _pair_parameters(self) -> None:
        places = [
            (module, name, sharded)
            for module in self.task.modules()
            for name, sharded in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self._forms.switch(plain=True)
        for module, name, sharded in places:
            if getattr(module, name).is_meta:  # it could never be given data
                setattr(module, name, nn.Parameter(sharding.local(sharded).new_empty(0), sharded.requires_grad))
            self.shard_of[getattr(module, name)] = sharded
        self._forms.switch(plain=False)


@contextmanager
def _casts_not_kept() -> Iterator[None]:
    """Autocast would keep its 16-bit copy of every block's whole weights until the forward pass ends."""
    previous = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(previous)


class TaskWrapper(nn.Module):
    """What DDP and FSDP wrap. They act around `forward`, and this one runs any of the task's methods."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


def _loss_through(wrapper: nn.Module, task: Task, batch: Any, step: int) -> Loss:
    # As a dict, since both look for the output's tensors, and not every version looks inside a dataclass.
    return Loss(**wrapper(lambda: vars(task(batch, step))))
