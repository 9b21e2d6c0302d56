"""Modules in two forms: as they were built, and as they train.

Sharding, compiling, recomputing and FP8 all change modules in place. Evaluation, the release and the user get the plain
form back, so none of them has to know what training did.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn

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
