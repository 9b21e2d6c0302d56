"""Passes through a model whose weights stand still, with the shortcuts that this allows on a CPU with bf16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from burnish.hardware.attention import is_faster_plainly, plain_attention
from burnish.hardware.machine import Machine


class FrozenPass:
    """Make one for a series of batches, and run each `with frozen():`. No weight may change during the series."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        on_x86 = machine.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        self._shortcuts = _Shortcuts() if on_x86 and machine.precision == "bf16" else nullcontext()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), self._machine.autocast(), self._shortcuts:
            yield


class _Shortcuts(TorchFunctionMode):
    """It acts on torch's functions, so it serves any model class, and leaves the model as it is."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[Tensor, Tensor | None] = {}

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        shortcut = None
        if function is functional.linear:
            shortcut = self._linear(*args, **kwargs or {})
        elif function is functional.scaled_dot_product_attention:
            shortcut = _attention(*args, **kwargs or {})
        elif function is functional.multi_head_attention_forward:
            # Given the transposed tokens that it usually gets, it copies its weights once for each token.
            compact = {tokens: tokens.contiguous() for tokens in args[:3]}
            args = (*(compact[tokens] for tokens in args[:3]), *args[3:])
        return function(*args, **kwargs or {}) if shortcut is None else shortcut

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Autocast and oneDNN would round and rearrange the weight again for each batch."""
        is_plain = type(weight) is nn.Parameter and weight.ndim == 2 and input.ndim > 1 and input.numel() > 0
        if not is_plain or not torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
            return None
        if weight not in self._packed:  # one batch alone would not repay the packing
            self._packed[weight] = None
            return None
        if self._packed[weight] is None:
            rows = input.shape[:-1].numel()
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), rows)
        bias = None if bias is None else bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(input.bfloat16(), self._packed[weight], bias, "none", [], "")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p or is_causal or enable_gqa or not is_faster_plainly(query, key):
        return None
    return plain_attention(query, key, value, attn_mask, scale)
