"""A vision transformer for images of one size, to export: no other library's rule for positions can apply to it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from burnish.models.vit.block import Attention, Span
from burnish.models.vit.network import VisionTransformer
from burnish.models.vit.positions import rotate


class _PlainAttention(Attention):
    """In the few operators that ONNX Runtime fuses best. The exporter's own form moves each tensor several times."""

    def forward(self, packed: Tensor, spans: Sequence[Span], class_only: bool = False) -> Tensor:
        (span,), width = spans, packed.shape[1]
        joint = self.qkv(packed).view(-1, span.tokens, 3 * self.heads, width // self.heads).transpose(1, 2)
        query, key, value = joint.split(self.heads, dim=1)
        if span.rotation is not None:
            query, key = rotate(query, *span.rotation), rotate(key, *span.rotation)
        weights = ((query[:, :, :1] if class_only else query) @ key.mT * (width // self.heads) ** -0.5).softmax(dim=-1)
        return self.proj((weights @ value).transpose(1, 2).reshape(-1, width))


class OneSizeViT(VisionTransformer):
    @torch.no_grad()
    def __init__(self, network: VisionTransformer, size: tuple[int, int]) -> None:
        """It shares the weights of `network`. `size` is the (height, width)."""
        with torch.device("meta"):
            super().__init__(network.architecture)
        self.load_state_dict(network.state_dict(), assign=True)
        for block in self.blocks:
            block.attn.__class__ = _PlainAttention
        self.requires_grad_(False).eval()
        # All that is added to the patches' projections: the prefix tokens, the bias and the positions.
        self.offsets, span = super()._embed(torch.zeros(1, 3, *size), None)
        self.rotation = span.rotation

    def _embed(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Span]:
        patch = self.architecture.patch_size
        rows, columns = (side // patch for side in pixels.shape[2:])
        grid = pixels[:, :, : rows * patch, : columns * patch].reshape(-1, 3, rows, patch, columns, patch)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, rows * columns, 3 * patch**2)
        projected = functional.linear(patches, self.patch_embed.proj.weight.flatten(1))
        tokens = functional.pad(projected, (0, 0, self.architecture.prefix_tokens, 0)) + self.offsets
        return tokens, Span(tokens.shape[0], tokens.shape[1], self.rotation)
