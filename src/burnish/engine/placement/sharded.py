"""FSDP2: each rank holds some rows of every parameter, of its gradient and of the optimizer's state.

Each of the task's blocks is gathered only while it runs. All other parameters are gathered for a whole micro-batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from burnish.config.shared import ParallelSettings
from burnish.engine.placement.single import Placement, Result, TaskWrapper, loss_through
from burnish.engine.task import Loss, Task
from burnish.errors import InputError
from burnish.hardware import Machine, sharding
from burnish.hardware.collectives import copy_from_first


class Sharded(Placement):
    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        self._entry: Any = TaskWrapper(task)
        super().__init__(task, machine, settings)
        self._pair_parameters()
        for param, whole in task.starting_weights():
            sharding.fill(param, whole)

    def loss(self, batch: Any, step: int) -> Loss:
        with _casts_not_kept():
            return loss_through(self._entry, self.task, batch, step)

    def call(self, work: Callable[[], Result]) -> Result:
        results: list[Result] = []
        try:
            with _casts_not_kept():
                self._entry(lambda: results.append(work()))
        except Exception:
            if hasattr(self._entry, "reset_iter_state"):
                self._entry.reset_iter_state()
            raise
        self._entry.reshard()  # only a backward pass would, and an update of the shards would then go unseen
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
        for unit in (*self._blocks, self._entry):
            plain = [param for param in unit.parameters() if not (sharding.is_sharded(param) or param.is_meta)]
            sharding.shard([unit], device, shards, stay_whole=unit is self._entry)
            for param in plain:
                param.data, param.grad = param.new_empty(0), None
        if not self.task.uses_every_parameter and hasattr(self._entry, "set_reduce_scatter_unused_params"):
            self._entry.set_reduce_scatter_unused_params(True)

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
