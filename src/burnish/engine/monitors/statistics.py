"""Statistics of a model's layers, from a forward pass that leaves no trace: no hook, changed buffer or random draw."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.engine import rng
from burnish.engine.module_state import SavedBuffers
from burnish.engine.nested import tensors_in
from burnish.engine.task import Task
from burnish.metrics.neighbours import effective_rank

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


_SAMPLE = 8192
_BINS = 16
_SILENT = 1e-3  # of the typical input: GELU and SiLU come close to zero and never reach it
_RECTIFIER = re.compile(r"(?<!Leaky)(?<!P)(?<!R)ReLU|GELU|SiLU|Mish|Hardswish")
_CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.Embedding)


def sample(tensor: Tensor) -> np.ndarray:
    """A copy of evenly spaced values. The spacing shares no factor with the size, so it favours no column."""
    stride = -(-tensor.numel() // _SAMPLE)
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 1
    return tensor.detach().reshape(-1)[::stride].cpu().to(torch.float64, copy=True).numpy()


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean())


def histogram(values: np.ndarray) -> dict[str, Any] | None:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        return None
    bins = np.minimum(((values - low) / (high - low or 1.0) * _BINS).astype(np.intp), _BINS - 1)
    return {"min": rounded(low), "max": rounded(high), "counts": np.bincount(bins, minlength=_BINS).tolist()}


def embedding_statistics(embeddings: Tensor) -> dict[str, float] | None:
    """`spread` is 1 where the directions are uniform and 0 where they are all one. `rank` is RankMe."""
    rows = embeddings.detach().flatten(1)[:256].cpu().double()
    if len(rows) < 4 or not rows.isfinite().all():
        return None
    directions = nn.functional.normalize(rows, dim=1)
    spread = directions.var(dim=0, correction=0).sum().sqrt()
    return {"spread": rounded(float(spread)), "rank": rounded(effective_rank(rows))}


class Activations:
    """A forward hook that records each innermost module's output."""

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, float]] = {}
        self.rectified: dict[str, tuple[int, int]] = {}
        """The units and the positions seen, for each layer that has a share of `dead` units."""
        self._channels_first = False
        self._previous: tuple[str, torch.Size] | None = None

    def __call__(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensor, given = next(floats_in(output), None), next(floats_in(inputs), None)
        passes_through = isinstance(module, nn.modules.dropout._DropoutNd | nn.Identity)
        passes_through |= ".parametrizations." in name  # those give a weight
        is_innermost = not module._modules.keys() - {"parametrizations"}
        is_innermost |= next(module.parameters(recurse=False), None) is not None
        if tensor is None or passes_through or not is_innermost:
            return
        if given is not None and isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            self._notice_functional_relu(given)
        if isinstance(module, _CHANNELS_FIRST + _CHANNELS_LAST):
            self._channels_first = isinstance(module, _CHANNELS_FIRST)
        name = self._unique(name or type(module).__name__)
        values = sample(tensor)
        low, high = torch.aminmax(tensor)
        statistics = {"mean": values.mean(), "std": values.std(), "min": low, "max": high}
        statistics["sparsity"] = 1 - np.count_nonzero(values) / len(values)
        self.layers[name] = {key: rounded(float(value)) for key, value in statistics.items()}
        self._previous = (name, tensor.shape)
        if given is not None and _RECTIFIER.search(type(module).__name__):
            self._count_dead(name, tensor, _SILENT * float(np.median(np.abs(sample(given)))))
            self._previous = None

    def _notice_functional_relu(self, given: Tensor) -> None:
        """`F.relu` has no module to hook. It shows as negative outputs that arrive at the next layer as zeros."""
        if self._previous and self._previous[1] == given.shape:
            name = self._previous[0]
            if self.layers[name]["min"] < 0 and given.min() == 0:
                self._count_dead(name, given, 0.0)

    def _count_dead(self, name: str, tensor: Tensor, silent: float) -> None:
        if tensor.ndim > 1:
            axis = 1 if self._channels_first else tensor.ndim - 1
            loudest = tensor.abs().amax(dim=[other for other in range(tensor.ndim) if other != axis])
            self.layers[name]["dead"] = rounded(int((loudest <= silent).sum()) / len(loudest))
            self.rectified[name] = (len(loudest), tensor.numel() // len(loudest))

    def _unique(self, name: str) -> str:
        """A module that runs several times is `relu`, `relu#2` and so on."""
        calls, unique = 1, name
        while unique in self.layers:
            calls += 1
            unique = f"{name}#{calls}"
        return unique
