"""Recomputing and compiling, a block at a time, and the way back to the plain modules.

Only `forward` is replaced, so no name in a checkpoint changes. Sharding and FP8 change modules in place too.
Evaluation, the release and the user get the plain form back, so none of them has to know what training did.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# Each size of crop, with and without gradients, is a graph of its own.
_MOST_GRAPHS = 64
_DEAR_TO_RECOMPUTE = (
    "mm",
    "addmm",
    "_scaled_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def recompute_and_compile(
    blocks: Sequence[nn.Module], checkpointing: Literal["none", "selective", "full"], *, compiled: bool
) -> None:
    if checkpointing == "none" and not compiled:
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if checkpointing == "selective":
        kept = [getattr(torch.ops.aten, name).default for name in _DEAR_TO_RECOMPUTE]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if checkpointing == "none" or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    shared = torch.compile(run) if compiled else run  # one function for all, so that like blocks share their graphs
    for block in blocks:
        block.forward = partial(shared, block.forward)


def room_for_graphs() -> AbstractContextManager[Any]:
    """The context in which compiled blocks run. Past its limit, torch would leave a further shape uncompiled."""
    config: Any = torch._dynamo.config
    return config.patch(recompile_limit=max(config.recompile_limit, _MOST_GRAPHS))


_ABSENT = object()


class Forms:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(dict.fromkeys(modules))
        self._changes: list[tuple[nn.Module, str, Any, Any]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """What is done to the modules in this block becomes their training form."""
        before = [_attributes(module) for module in self.modules]
        for module in self.modules:  # the tables of parameters and hooks are changed in place
            vars(module).update({name: copy(held) for name, held in vars(module).items() if isinstance(held, dict)})
        try:
            yield
        finally:
            for module, plain in zip(self.modules, before):
                training = _attributes(module)
                for name in plain.keys() | training.keys():
                    old, new = plain.get(name, _ABSENT), training.get(name, _ABSENT)
                    if _is_same(old, new):
                        _set(module, name, old)
                    else:
                        self._changes.append((module, name, old, new))

    def switch(self, *, plain: bool) -> None:
        for module, name, old, new in self._changes:
            _set(module, name, old if plain else new)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), "__class__": type(module)}


def _set(module: nn.Module, name: str, value: Any) -> None:
    if name == "__class__":
        object.__setattr__(module, name, value)
    elif value is _ABSENT:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = value


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(old[key] is new[key] for key in old)
    return old is new
