"""Trying a task's step, to time it or to count it. No weight, buffer, gradient or random state is left changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from burnish.engine.nested import to_device
from burnish.engine.task import Task
from burnish.hardware import Machine


def trial_step(task: Task, batch: Any, machine: Machine, step: int = 0) -> None:
    """The forward and the backward pass. It returns once the device has finished."""
    batch = to_device(batch, machine.device)
    with _undone(task, machine.device):
        with machine.autocast():
            task.prepare([batch], step)
            loss = task(batch, step).total
        with machine.products():
            loss.backward()
        loss.item()


def count_step(task: Task, batch: Any, machine: Machine, step: int = 0) -> tuple[int, int]:
    """The FLOPs of both passes, and the bytes of fp32 activations that are kept between them."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in task.parameters()}
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda same: same):
        trial_step(task, batch, replace(machine, precision="fp32", onednn=False), step)
    return counter.get_total_flops(), sum(size for address, size in kept.items() if address not in weights)


@contextmanager
def _undone(task: Task, device: torch.device) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    task.zero_grad()
    for buffer, before in buffers:
        buffer.copy_(before)
