"""T5's forward pass over packed sequences. It reads the stock model's own parameters, so nothing is converted."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.t5.layers import attend, dropout, rms_norm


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
    table = model.encoder.embed_tokens.weight
    if table is not model.decoder.embed_tokens.weight:
        return model.encoder.embed_tokens(input_ids), model.decoder.embed_tokens(decoder_ids)
    # A tied head gives the table a dense gradient anyway. A sparse one adds to that, and spares a table of zeros.
    embedded = F.embedding(torch.cat([input_ids, decoder_ids]), table, sparse=table is model.lm_head.weight)
    return embedded.split([len(input_ids), len(decoder_ids)])
