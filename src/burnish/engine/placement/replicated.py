"""DDP: every rank holds the whole task, and the gradients are averaged while the backward pass runs."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from burnish.config.shared import ParallelSettings
from burnish.engine.placement.single import Placement, TaskWrapper, loss_through
from burnish.engine.task import Loss, Task
from burnish.hardware import Machine
from burnish.hardware.collectives import copy_from_first


class Replicated(Placement):
    def __init__(self, task: Task, machine: Machine, settings: ParallelSettings) -> None:
        super().__init__(task, machine, settings)
        copy_from_first([*task.parameters(), *task.buffers()], machine.device)
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        # A parameter that no rank used keeps no gradient, so the optimizer passes it over as it does in one process.
        # DDP warns on every rank if it finds no such parameter, so it is given one.
        entry = TaskWrapper(task)
        entry.never_used = nn.Parameter(torch.zeros(1, device=machine.device))
        self._entry = DistributedDataParallel(
            entry, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True, **own_buffers
        )

    def loss(self, batch: Any, step: int) -> Loss:
        return loss_through(self._entry, self.task, batch, step)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._entry.no_sync()

    def make_plain(self) -> None:
        copy_from_first(self.task.buffers(), self.machine.device)  # batch norm's differ, and the first rank's are saved
        super().make_plain()

    def close(self, *, together: bool = True) -> None:
        super().close(together=together)
        del self._entry  # its hooks on the parameters go with it
