"""What a forward pass can change in a module, and how to take it back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_ALWAYS_COPIED = 1 << 16  # batch norm updates its statistics without raising their version, but they are small


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in root.modules()]
    root.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        root.train(modes[0][1])  # an override of train() may do more than set flags
        for module, mode in modes:
            module.training = mode


def has_lazy_parts(module: nn.Module) -> bool:
    return any(map(is_lazy, (*module.parameters(), *module.buffers())))


class SavedBuffers:
    """A copy of the persistent buffers, so that a bad batch cannot poison a queue or a running mean."""

    def __init__(self, root: nn.Module) -> None:
        self._places = [
            (module, name)
            for module in root.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._saved: dict[int, tuple[Tensor, int, Tensor]] = {}

    def remember(self) -> None:
        for place, (module, name) in enumerate(self._places):
            buffer = getattr(module, name)
            if buffer is not None and not is_lazy(buffer) and self._may_have_changed(place, buffer):
                self._saved[place] = (buffer, _version(buffer), buffer.detach().clone())

    @torch.no_grad()
    def undo(self) -> None:
        for place, (_, _, copy) in self._saved.items():
            module, name = self._places[place]
            buffer = getattr(module, name)
            if buffer is None or buffer.shape != copy.shape:
                setattr(module, name, copy.clone())
            elif self._may_have_changed(place, buffer) and _is_writable(buffer):
                buffer.copy_(copy)

    def _may_have_changed(self, place: int, buffer: Tensor) -> bool:
        if place not in self._saved or buffer.numel() <= _ALWAYS_COPIED:
            return True
        original, version, _ = self._saved[place]
        return buffer is not original or _version(buffer) != version


def _is_writable(tensor: Tensor) -> bool:
    """An expanded view is not, so nothing can have changed it."""
    return tensor.layout == torch.strided and not tensor.is_inference() and 0 not in tensor.stride()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
