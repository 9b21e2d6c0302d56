"""burnish's own vision transformer, split. It holds DINOv2, DINOv3 and what `dino` trains."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.models.split.base import SplitBackbone
from burnish.models.vit.block import Span
from burnish.models.vit.network import VisionTransformer
from burnish.models.vit.positions import patch_coordinates, rope_rotation


class SplitViT(SplitBackbone):
    """For dense work, `embedded` and `after_blocks` give the tokens of any depth, at any size."""

    def __init__(self, network: VisionTransformer, folder: Path | None) -> None:
        super().__init__(folder)
        self.network, self.cut = network.requires_grad_(False).eval(), len(network.blocks)

    @property
    def pools_patches(self) -> bool:
        """DINOv2's classifiers read the patches' mean beside the class token. Those with rotary positions do not."""
        return bool(self.network.architecture.pos_embed_grid)

    def all_blocks(self) -> list[nn.Module]:
        return list(self.network.blocks)

    def description(self) -> dict[str, Any]:
        return asdict(self.network.architecture)

    def split(self, tuned_blocks: int, size: tuple[int, int]) -> None:
        patch = self.network.architecture.patch_size
        if uneven := [side for side in size if side % patch]:
            raise InputError(
                f"An image side of {uneven[0]} px is no whole number of this model's {patch} px patches. "
                f"Try {patch * max(1, round(uneven[0] / patch))}."
            )
        self.droppable_tokens = (size[0] // patch) * (size[1] // patch)
        super().split(tuned_blocks, size)

    def front(self, pixels: Tensor) -> Tensor:
        if self.cut == 0:
            return pixels
        tokens = self.after_blocks(self.embedded(pixels), 0, [self.cut], self.size)[0]
        return tokens if self.tail_blocks() else self._pooled(tokens)

    def tail(self, activations: Tensor, kept: Tensor | None = None) -> Tensor:
        if not self.tail_blocks():
            return activations
        tokens = activations if self.cut else self.embedded(activations)
        return self._pooled(self.after_blocks(tokens, self.cut, [len(self.network.blocks)], self.size, kept)[0])

    def embedded(self, pixels: Tensor) -> Tensor:
        """(samples, tokens, width), as the first block takes them: the class and storage tokens, then the patches."""
        return self.network._embed(pixels, None)[0]

    def after_blocks(
        self, tokens: Tensor, done: int, depths: Sequence[int], size: Sequence[int], kept: Tensor | None = None
    ) -> list[Tensor]:
        """From the tokens after `done` blocks to those after each of `depths`, before the final norm.

        `size` is the images' (height, width).
        """
        rotation = self._rotation(tokens, size, kept)
        tokens = tokens if kept is None else self._with_patches(tokens, kept)
        spans, found = [Span(len(tokens), tokens.shape[1], rotation)], {done: tokens}
        for depth in range(done + 1, max(depths) + 1):
            tokens = self.network.blocks[depth - 1](tokens.flatten(0, 1), spans).view_as(tokens)
            if depth in depths:
                found[depth] = tokens
        return [found[depth] for depth in depths]

    def _pooled(self, tokens: Tensor) -> Tensor:
        cls, _, patches = self.network._finish(tokens, is_local=False)
        return torch.cat([cls, patches.mean(dim=1)], dim=1) if self.pools_patches else cls

    def _rotation(self, tokens: Tensor, size: Sequence[int], kept: Tensor | None) -> tuple[Tensor, Tensor] | None:
        architecture = self.network.architecture
        if architecture.pos_embed_grid:
            return None
        rows, columns = (side // architecture.patch_size for side in size)
        whole = rope_rotation(architecture, patch_coordinates(architecture, rows, columns, augment=False), tokens)
        if kept is None:
            return whole
        cos, sin = (self._with_patches(part.expand(len(kept), -1, -1), kept)[:, None] for part in whole)
        return cos, sin
