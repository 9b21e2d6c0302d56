"""Attention by the faster of two routes. This file ships in releases, and needs only torch."""

import torch
from torch import Tensor
from torch.nn import functional

_MOST_SCORES = 1 << 26  # the plain route holds them all at once

fused_bf16_is_slow = False
"""On a CPU with bf16 but no AMX, the fused kernel is three times slower than two products, and more so backwards.
burnish sets this where it is so. A release does not look at the CPU, and takes the fused kernel."""


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """As `scaled_dot_product_attention`, for (samples, heads, tokens, head width) and a mask of what may be seen."""
    if not is_faster_plainly(query, key):
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    if causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    return plain_attention(query, key, value, mask)


def is_faster_plainly(query: Tensor, key: Tensor) -> bool:
    if query.dtype != torch.bfloat16 or query.device.type != "cpu" or torch.compiler.is_compiling():
        return False
    return fused_bf16_is_slow and query.shape[:-1].numel() * key.shape[-2] <= _MOST_SCORES


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scaled.contiguous() @ key.contiguous().mT
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(dim=-1) @ value.contiguous()
