"""Greedy decoding for T5 on a CPU. It gives what `generate` gives, but a finished row leaves the batch at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.hardware.frozen import can_pack, packed_linear
from burnish.models.t5 import packed
from burnish.models.t5.layers import small_products

Product = Callable[[Tensor], Tensor]

_ENCODED_TOGETHER = 2048  # tokens: enough for full speed, and few enough for the activations to stay in the cache


@dataclass
class _Block:
    stock: Any
    own_in: Product
    own_out: Product
    cross_in: Product
    cross_out: Product
    dense_in: Product
    dense_out: Product


class GreedyT5:
    """A snapshot of the decoder's weights, laid out for products with few rows. Use it without gradients."""

    def __init__(self, model: Any, *, prepack: bool = True) -> None:
        self.model = model
        self.head = _product([model.lm_head], prepack)
        self.blocks = []
        for block in model.decoder.block:
            own, cross = block.layer[0].SelfAttention, block.layer[1].EncDecAttention
            dense = block.layer[2].DenseReluDense
            dense_in = [dense.wi] if hasattr(dense, "wi") else [dense.wi_0, dense.wi_1]
            groups = [[own.q, own.k, own.v], [own.o], [cross.q], [cross.o], dense_in, [dense.wo]]
            self.blocks.append(_Block(block, *(_product(group, prepack) for group in groups)))

    def __call__(self, inputs: Sequence[Sequence[int]], start: int, ends: Sequence[int], limit: int) -> list[list[int]]:
        """Each input's new tokens: up to and with one of `ends`, or `limit` of them."""
        lengths = torch.tensor([len(ids) for ids in inputs])
        memory = self._memory(inputs)  # (blocks, key and value, rows, heads, input tokens, head width)
        past = memory.new_empty(*memory.shape[:4], limit, memory.shape[5])
        padding = memory.new_zeros(len(inputs), 1, 1, memory.shape[4])
        padding.masked_fill_(torch.arange(memory.shape[4]) >= lengths.view(-1, 1, 1, 1), -torch.inf)
        bias = packed.offset_bias(self.model.decoder, limit)[None, :, None, :limit].contiguous()

        outputs: list[list[int]] = [[] for _ in inputs]
        rows = list(range(len(inputs)))  # the input that each place of the batch holds
        for step in range(limit):
            live, longest = len(rows), max(len(inputs[row]) for row in rows)
            tokens = self._next_tokens(
                torch.tensor([outputs[row][-1] if step else start for row in rows]),
                past[:, :, :live, :, : step + 1],
                bias[..., limit - 1 - step :],
                memory[:, :, :live, :, :longest],
                padding[:live, ..., :longest],
            )
            for place, token in reversed(list(enumerate(tokens.tolist()))):
                outputs[rows[place]].append(token)
                if token in ends:  # the last row moves into its place, so that no other row is copied
                    last, moved = len(rows) - 1, rows.pop()
                    if place < last:
                        rows[place] = moved
                        past[:, :, place, :, : step + 1] = past[:, :, last, :, : step + 1]
                        memory[:, :, place], padding[place] = memory[:, :, last], padding[last]
            if not rows:
                break
        return outputs

    def _memory(self, inputs: Sequence[Sequence[int]]) -> Tensor:
        config, longest = self.model.config, max(map(len, inputs))
        memory = self.model.lm_head.weight.new_zeros(
            len(self.blocks), 2, len(inputs), config.num_heads, longest, config.d_kv
        )
        together = max(1, _ENCODED_TOGETHER // longest)
        for first in range(0, len(inputs), together):
            group = inputs[first : first + together]
            lengths = [len(ids) for ids in group]
            embedded = self.model.encoder.embed_tokens(torch.tensor([token for ids in group for token in ids]))
            encoded = packed.encode(self.model, embedded, lengths)
            for block, stored in zip(self.blocks, memory):
                for side, rows in zip(stored, packed.project(encoded, block.stock.layer[1].EncDecAttention, "kv")):
                    for row, part in enumerate(rows.split(lengths), first):
                        side[row, :, : len(part)] = part.transpose(0, 1)
        return memory

    def _next_tokens(self, tokens: Tensor, past: Tensor, bias: Tensor, memory: Tensor, padding: Tensor) -> Tensor:
        rows, heads = len(tokens), past.shape[3]
        hidden = self.model.decoder.embed_tokens(tokens)
        for block, own_past, own_memory in zip(self.blocks, past, memory):
            own, cross, dense = block.stock.layer
            projected = block.own_in(packed.normalised(own.layer_norm, hidden)).view(rows, 3, heads, -1)
            own_past[..., -1, :] = projected[:, 1:].transpose(0, 1)
            hidden += block.own_out(_attend(projected[:, 0], own_past, bias))
            queries = block.cross_in(packed.normalised(cross.layer_norm, hidden)).view(rows, heads, -1)
            hidden += block.cross_out(_attend(queries, own_memory, padding))
            inner, *gate = block.dense_in(packed.normalised(dense.layer_norm, hidden)).split(self.model.config.d_ff, 1)
            inner = packed.activated(dense.DenseReluDense.act, inner)
            hidden += block.dense_out(inner * gate[0] if gate else inner)
        return self.head(packed.head_input(self.model, hidden)).max(1).indices


def _attend(queries: Tensor, keys_and_values: Tensor, bias: Tensor) -> Tensor:
    keys, values = keys_and_values
    with small_products():
        return ((queries[:, :, None] @ keys.mT).add_(bias).softmax(-1) @ values).flatten(1)


def _product(layers: Sequence[nn.Linear], prepack: bool) -> Product:
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
    if not (prepack and weight.dtype == torch.float32 and can_pack()):
        return lambda rows: F.linear(rows, weight)
    linear = packed_linear(weight, 64)  # for a few rows, that halves a product's time
    return lambda rows: linear(rows, None)
