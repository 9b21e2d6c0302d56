"""T5's forward pass over sequences laid end to end with no padding. It reads the stock model's own parameters.

So nothing is converted. The layers are written to touch memory as seldom as a CPU allows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.parametrize import is_parametrized

_MASK_LEVELS = 1 << 16
_LARGE_PRODUCT = 1 << 23  # multiplications


def is_plain_t5(model: nn.Module) -> bool:
    """Whether this file can run the model: T5, T5 1.1, Flan-T5, mT5, ByT5, CodeT5 and the like."""
    return type(model).__name__ in ("T5ForConditionalGeneration", "MT5ForConditionalGeneration")


def decoder_states(
    model: Any, input_ids: Tensor, input_lengths: Sequence[int], decoder_ids: Tensor, decoder_lengths: Sequence[int]
) -> Tensor:
    """(decoder tokens, width), ready for the head. Both sets of ids are flat, one sequence after another."""
    rate = model.encoder.dropout.p if model.training else 0.0
    inputs, hidden = _embed(model, input_ids, decoder_ids)
    memory = encode(model, inputs, input_lengths, rate)
    hidden = dropout(hidden, rate)
    bias = position_bias(model.decoder, max(decoder_lengths))
    bias = bias.masked_fill(torch.ones_like(bias[0], dtype=torch.bool).triu(1), -torch.inf)
    for block in model.decoder.block:
        own, cross, dense = block.layer
        hidden = hidden + dropout(_self_attention(own, hidden, bias, decoder_lengths, rate), rate)
        attention = cross.EncDecAttention
        (queries,) = project(normalised(cross.layer_norm, hidden), attention, "q")
        keys, values = project(memory, attention, "kv")
        mixed = attend(queries, keys, values, None, decoder_lengths, input_lengths, rate)
        hidden = hidden + dropout(attention.o(mixed), rate)
        hidden = hidden + dropout(feed_forward(dense, hidden, rate), rate)
    return dropout(head_input(model, hidden), rate)


def encode(model: Any, embedded: Tensor, lengths: Sequence[int], rate: float = 0.0) -> Tensor:
    hidden = dropout(embedded, rate)
    bias = position_bias(model.encoder, max(lengths))
    for block in model.encoder.block:
        own, dense = block.layer
        hidden = hidden + dropout(_self_attention(own, hidden, bias, lengths, rate), rate)
        hidden = hidden + dropout(feed_forward(dense, hidden, rate), rate)
    return dropout(normalised(model.encoder.final_layer_norm, hidden), rate)


def head_input(model: Any, hidden: Tensor) -> Tensor:
    hidden = normalised(model.decoder.final_layer_norm, hidden)
    return hidden * model.config.d_model**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else hidden


def offset_bias(stack: Any, length: int) -> Tensor:
    """(heads, 2 length - 1): the bias for keys from `length - 1` places before the query to as many after it."""
    return stack.block[0].layer[0].SelfAttention.compute_bias(1, 2 * length - 1, past_seen_tokens=length - 1)[0, :, 0]


def position_bias(stack: Any, length: int) -> Tensor:
    """(heads, length, length), as sliding windows: a lookup for each pair of positions has a slow backward pass."""
    return offset_bias(stack, length).contiguous().unfold(1, length, 1).flip(1).contiguous()


def normalised(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def project(hidden: Tensor, attention: Any, names: str) -> tuple[Tensor, ...]:
    """Some of "q", "k" and "v", each as (tokens, heads, head width), from one matrix product."""
    if is_parametrized(attention.q):  # adapters
        return tuple(getattr(attention, name)(hidden).view(len(hidden), attention.n_heads, -1) for name in names)
    weight = torch.cat([getattr(attention, name).weight for name in names])
    return F.linear(hidden, weight).view(len(hidden), len(names), attention.n_heads, -1).unbind(1)


def feed_forward(layer: Any, hidden: Tensor, rate: float = 0.0) -> Tensor:
    dense, hidden = layer.DenseReluDense, normalised(layer.layer_norm, hidden)
    if hasattr(dense, "wi"):
        inner = activated(dense.act, dense.wi(hidden))
    else:
        inner = activated(dense.act, dense.wi_0(hidden)) * dense.wi_1(hidden)
    return dense.wo(dropout(inner, rate))


def activated(activation: nn.Module, values: Tensor) -> Tensor:
    if isinstance(activation, nn.ReLU):
        return values.relu_()
    if type(activation).__name__ == "NewGELUActivation":  # the same formula, in one pass and not eight
        return F.gelu(values, approximate="tanh")
    return activation(values)


def _self_attention(layer: Any, hidden: Tensor, bias: Tensor, lengths: Sequence[int], rate: float) -> Tensor:
    queries, keys, values = project(normalised(layer.layer_norm, hidden), layer.SelfAttention, "qkv")
    return layer.SelfAttention.o(attend(queries, keys, values, bias, lengths, lengths, rate))


def _embed(model: Any, input_ids: Tensor, decoder_ids: Tensor) -> Sequence[Tensor]:
    first, second = model.encoder.embed_tokens, model.decoder.embed_tokens
    if is_parametrized(first) or (table := first.weight) is not second.weight:
        return first(input_ids), second(decoder_ids)
    # A tied head gives the table a dense gradient anyway. A sparse one adds to that, and spares a table of zeros.
    embedded = F.embedding(torch.cat([input_ids, decoder_ids]), table, sparse=table is model.lm_head.weight)
    return embedded.split([len(input_ids), len(decoder_ids)])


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
