"""Layers for sequences laid end to end with no padding, written to touch memory as seldom as a CPU allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_MASK_LEVELS = 1 << 16
_LARGE_PRODUCT = 1 << 23  # multiplications


def dropout_mask(like: Tensor, rate: float) -> Tensor:
    """0 or 1 / (1 - rate). One 64-bit draw serves four elements: the CPU's generator is serial, and dropout's cost."""
    dropped = min(round(rate * _MASK_LEVELS), _MASK_LEVELS - 1)
    words = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device).random_(-(2**63), None)
    kept = words.view(torch.int16)[: like.numel()].view(like.shape) >= dropped - _MASK_LEVELS // 2
    return kept.to(like.dtype).mul_(_MASK_LEVELS / (_MASK_LEVELS - dropped))


def dropout(values: Tensor, rate: float) -> Tensor:
    return values * dropout_mask(values, rate) if rate else values


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    """(tokens, width) over its root mean square, times `weight`."""
    return _RmsNorm.apply(values, weight, eps)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
    dropout_rate: float = 0.0,
) -> Tensor:
    """Unscaled attention within each sequence: (tokens, heads, head width) in, (tokens, heads x head width) out.

    `bias` is (heads, longest, longest), and its corner is added to each sequence's scores. The scores are in fp32
    even under autocast, since bf16 is too coarse for them unscaled.
    """
    needs_backward = torch.is_grad_enabled() and any(part.requires_grad for part in (queries, keys, values))
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(queries, keys, values, bias, query_lengths, key_lengths, dropout_rate, needs_backward)


@contextmanager
def small_products() -> Iterator[None]:
    """For products whose shapes seldom repeat: no autocast, and no oneDNN, which compiles a kernel for each shape."""
    onednn: Any = torch.backends.mkldnn
    previous, onednn.enabled = onednn.enabled, False
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        onednn.enabled = previous


def _by_sequence(packed: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    """Views of (heads, length, head width)."""
    return packed.transpose(0, 1).split(list(lengths), dim=1)


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    with small_products():
        return _precise(left) @ _precise(right)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In `right`'s own precision where the product is large enough to repay a kernel of its own."""
    if right.dtype == torch.bfloat16 and left.numel() * right.shape[-1] >= _LARGE_PRODUCT:
        return left.bfloat16() @ right
    return _exact_product(left, right)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(values, weight, scale)
        return (values * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # Layer norm has a fused kernel. With a mean of zero it differs by one term, which is added back.
        values, weight, scale = ctx.saved_tensors
        grad_values, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, values, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        with small_products():
            return grad_values.add_(grad.mv(weight)[:, None] * scale / len(weight)), grad_weight, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        dropout_rate: float,
        needs_backward: bool,
    ) -> Tensor:
        output = queries.new_empty(queries.shape)
        kept: list[Tensor | None] = []
        for query, key, value, result in zip(
            _by_sequence(queries, query_lengths),
            _by_sequence(keys, key_lengths),
            _by_sequence(values, key_lengths),
            _by_sequence(output, query_lengths),
        ):
            scores = _exact_product(query, key.mT)
            if bias is not None:
                scores += bias[:, : query.shape[1], : key.shape[1]]
            weights = scores.softmax(-1)
            mask = dropout_mask(weights, dropout_rate) if dropout_rate else None
            result.copy_(_product(weights if mask is None else weights * mask, value))
            if needs_backward:
                kept += [weights, mask]
        ctx.save_for_backward(queries, keys, values, bias, *kept)
        ctx.lengths = (query_lengths, key_lengths, key_lengths)
        return output.flatten(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, bias, *kept = ctx.saved_tensors
        grads = [part.new_empty(part.shape) for part in (queries, keys, values)]
        grad_bias = None if bias is None else torch.zeros_like(bias)
        for query, key, value, grad_query, grad_key, grad_value, grad_result, weights, mask in zip(
            *map(_by_sequence, (queries, keys, values), ctx.lengths),
            *map(_by_sequence, grads, ctx.lengths),
            _by_sequence(grad.reshape(queries.shape), ctx.lengths[0]),
            kept[::2],
            kept[1::2],
        ):
            grad_value.copy_(_product((weights if mask is None else weights * mask).mT, grad_result))
            grad_weights = _precise(_product(grad_result, value.mT))
            if mask is not None:
                grad_weights *= mask
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_query.copy_(_product(grad_scores, key))
            grad_key.copy_(_product(grad_scores.mT, query))
            if grad_bias is not None:
                grad_bias[:, : query.shape[1], : key.shape[1]] += grad_scores
        return *grads, grad_bias, None, None, None, None
