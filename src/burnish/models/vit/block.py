"""A transformer block over packed tokens: crops of every size lie in one (tokens, width) matrix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.hardware.attention import attention

from .architecture import Architecture
from .positions import rotate


class Span(NamedTuple):
    """A run of rows in the packed matrix: `samples` crops of `tokens` rows each."""

    samples: int
    tokens: int
    rotation: tuple[Tensor, Tensor] | None


def unpack(packed: Tensor, spans: Sequence[Span]) -> list[Tensor]:
    """A (samples, tokens, width) view for each span."""
    parts = packed.split([span.samples * span.tokens for span in spans]) if len(spans) > 1 else (packed,)
    return [part.unflatten(0, (span.samples, span.tokens)) for part, span in zip(parts, spans)]


def pack(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)


def make_norm(architecture: Architecture) -> nn.LayerNorm | nn.RMSNorm:
    kind = nn.RMSNorm if architecture.norm_layer == "rmsnorm" else nn.LayerNorm
    return kind(architecture.embed_dim, eps=architecture.norm_eps)


class KeyMaskedLinear(nn.Linear):
    """The joint projection to queries, keys and values, where the keys' third of the bias has no effect."""

    def effective_bias(self) -> Tensor:
        query, key, value = self.bias.chunk(3)
        return torch.cat([query, torch.zeros_like(key), value])

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, self.weight, self.effective_bias())


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.heads = architecture.embed_dim, architecture.num_heads
        linear = KeyMaskedLinear if architecture.qkv_bias and architecture.mask_k_bias else nn.Linear
        self.qkv = linear(width, 3 * width, bias=architecture.qkv_bias)
        self.proj = nn.Linear(width, width, bias=architecture.proj_bias)

    def forward(self, packed: Tensor, spans: Sequence[Span], class_only: bool = False) -> Tensor:
        mixed = []
        for joint, span in zip(unpack(self.qkv(packed), spans), spans):
            query, key, value = (part.transpose(1, 2) for part in joint.unflatten(2, (3, self.heads, -1)).unbind(2))
            if span.rotation is not None:
                query, key = rotate(query, *span.rotation), rotate(key, *span.rotation)
            attended = attention(query[:, :, :1] if class_only else query, key, value)
            mixed.append(attended.transpose(1, 2).flatten(2))
        return self.proj(pack(mixed))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(width, hidden, bias), nn.GELU(), nn.Linear(hidden, width, bias)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(tokens)))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.w1, self.act, self.w2 = nn.Linear(width, hidden, bias), nn.SiLU(), nn.Linear(width, hidden, bias)
        self.w3 = nn.Linear(hidden, width, bias)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.w3(self.act(self.w1(tokens)) * self.w2(tokens))


class LayerScale(nn.Module):
    """Adds a branch to the stream, through a gain for each channel if there is one."""

    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), float(start))) if start else None

    def forward(self, stream: Tensor, branch: Tensor) -> Tensor:
        return stream + branch if self.gamma is None else torch.addcmul(stream, branch, self.gamma)


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.drop_path_rate = architecture.embed_dim, architecture.drop_path_rate
        feed_forward = SwiGLU if architecture.ffn_layer == "swiglu" else Mlp
        self.norm1 = make_norm(architecture)
        self.attn = Attention(architecture)
        self.ls1 = LayerScale(width, architecture.layerscale)
        self.norm2 = make_norm(architecture)
        self.mlp = feed_forward(width, architecture.ffn_hidden, architecture.ffn_bias)
        self.ls2 = LayerScale(width, architecture.layerscale)

    def forward(
        self, packed: Tensor, spans: Sequence[Span], class_only: bool = False, rows: Tensor | None = None
    ) -> Tensor:
        """With `class_only`, only each crop's first row is computed and returned, and no path is dropped.

        With `rows`, the others may be left unfinished.
        """
        if self.training and self.drop_path_rate and not class_only:
            packed = self._add_for_some(packed, spans, self.ls1, lambda rows, kept: self.attn(self.norm1(rows), kept))
            return self._add_for_some(packed, spans, self.ls2, lambda rows, kept: self.mlp(self.norm2(rows)))
        attended = self.attn(self.norm1(packed), spans, class_only)
        if class_only:
            packed = pack([part[:, :1] for part in unpack(packed, spans)])
        packed = self.ls1(packed, attended)
        if rows is None or class_only:
            return self.ls2(packed, self.mlp(self.norm2(packed)))
        some = packed.index_select(0, rows)
        return packed.index_copy(0, rows, self.ls2(some, self.mlp(self.norm2(some))))

    def _add_for_some(
        self, packed: Tensor, spans: Sequence[Span], add: LayerScale, branch: Callable[[Tensor, list[Span]], Tensor]
    ) -> Tensor:
        """Run `branch` on a random share of each span's samples only, scaled up so that its mean is unchanged."""
        kept, chosen_rows, scales = [], [], []
        for span, rows in zip(spans, unpack(torch.arange(len(packed), device=packed.device), spans)):
            count = max(int(span.samples * (1 - self.drop_path_rate)), 1)
            kept.append(Span(count, span.tokens, span.rotation))
            chosen_rows.append(rows[torch.randperm(span.samples, device=packed.device)[:count]])
            scales.append(packed.new_full((count, span.tokens, 1), span.samples / count))
        chosen = pack(chosen_rows)
        stream = packed.index_select(0, chosen)
        return packed.index_copy(0, chosen, add(stream, branch(stream, kept) * pack(scales)))
