"""A forward pass that is looked into, and that leaves no trace: no hook, no changed buffer, no random draw."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.engine import rng
from burnish.engine.module_state import SavedBuffers
from burnish.engine.nested import tensors_in
from burnish.engine.task import Task

Hook = Callable[[str, nn.Module, Any, Any], None]
"""Gets a module's name, the module, its inputs and its output."""


def plain_name(name: str) -> str:
    """Without the parts that compiling and recomputing add."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def parameter_names(task: Task) -> dict[nn.Parameter, str]:
    return {param: plain_name(name) for root in (task, task.watched()) for name, param in root.named_parameters()}


def floats_in(value: Any) -> Iterator[Tensor]:
    for tensor in tensors_in(value):
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            yield tensor.detach()


@contextmanager
def looked_into(task: Task, device: torch.device, hook: Hook) -> Iterator[None]:
    buffers = SavedBuffers(task)
    buffers.remember()
    with ExitStack() as undo:
        undo.enter_context(rng.preserved(device))
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores hooks that are added later
        undo.callback(buffers.undo)
        for name, module in task.watched().named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(_attributes_kept(module))
                undo.enter_context(module.register_forward_hook(partial(hook, plain_name(name))))
        yield


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """A recurrent model may carry its state from one call to the next in a plain attribute, or in an unsaved buffer."""
    attributes = {name: value for name, value in vars(module).items() if _is_state(value)}
    unsaved = {name: module._buffers[name] for name in module._non_persistent_buffers_set if name in module._buffers}
    try:
        yield
    finally:
        vars(module).update(attributes)
        module._buffers.update(unsaved)


def _is_state(value: Any) -> bool:
    return value is None or isinstance(value, Tensor | tuple | int | float)
