"""A vision transformer, and a light decoder on several of its depths. This file ships in releases."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.models.vit.network import VisionTransformer
from burnish.recipes.segment.sliding_windows import CELLS, blended, corners, cut

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 32768


class Decoder(nn.Module):
    """A linear head, and a correction to it that starts at zero and takes its edges from the image.

    It is local, and no norm spans a sample or a batch, so what it learns on crops holds for whole windows.
    """

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, features: int, width: int, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        middle, fine = max(8, 3 * width // 16), max(8, width // 16)
        self.dropout = dropout
        self.register_buffer("feature_mean", torch.zeros(features))
        self.register_buffer("feature_std", torch.ones(features))
        self.linear = nn.Linear(features, classes)
        self.project = nn.Linear(features, width)
        self.mix = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.to_middle = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16 * middle))
        self.image_fine = nn.Conv2d(3, fine, 4, stride=2, padding=1)
        self.image_middle = nn.Conv2d(fine, fine, 4, stride=2, padding=1)
        self.middle = nn.Conv2d(middle + fine, middle, 3, padding=1)
        self.to_fine = nn.Linear(middle, 4 * fine)
        self.fine = nn.Conv2d(2 * fine, fine, 3, padding=1)
        self.middle_logits, self.fine_logits = nn.Linear(middle, classes), nn.Linear(fine, classes)
        for tensor in (*self.middle_logits.parameters(), *self.fine_logits.parameters()):
            nn.init.zeros_(tensor)

    def forward(self, depths: Sequence[Tensor], pixels: Tensor) -> Tensor:
        """From each depth's (samples, rows, columns, width) patches, to (samples, classes, 8 rows, 8 columns)."""
        features = (joined(depths) - self.feature_mean) / self.feature_std
        coarse = self.linear(features)
        if self.training and self.dropout:
            features = features * functional.dropout(torch.ones_like(features[:, :1, :1]), self.dropout)
        hidden = self.project(features)
        hidden = hidden + self.mlp(hidden + _convolved(self.mix, hidden))

        image = _resized(pixels.permute(0, 2, 3, 1).contiguous(), [2 * CELLS * side for side in coarse.shape[1:3]])
        image_fine = _convolved(self.image_fine, image).relu()
        image_middle = _convolved(self.image_middle, image_fine).relu()
        middle = _spread(functional.gelu(self.to_middle(hidden)), 4)
        middle = middle + _convolved(self.middle, torch.cat([middle, image_middle], dim=3)).relu()
        fine = _convolved(self.fine, torch.cat([_spread(self.to_fine(middle), 2), image_fine], dim=3)).relu()

        logits = _resized(coarse, middle.shape[1:3]) + self.middle_logits(middle)
        return (_resized(logits, fine.shape[1:3]) + self.fine_logits(fine)).permute(0, 3, 1, 2)


def joined(depths: Sequence[Tensor]) -> Tensor:
    """The depths' tokens side by side, each normalised by itself."""
    return torch.cat([functional.layer_norm(tokens, tokens.shape[-1:]) for tokens in depths], dim=-1)


# Between layers the channels come last, where a CPU's convolutions are fastest.
def _convolved(layer: nn.Module, maps: Tensor) -> Tensor:
    return layer(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(maps.permute(0, 3, 1, 2), tuple(size), mode="bilinear").permute(0, 2, 3, 1)


def _spread(maps: Tensor, side: int) -> Tensor:
    """Each position's channels become a square of positions."""
    samples, rows, columns, _ = maps.shape
    squares = maps.reshape(samples, rows, columns, side, side, -1).transpose(2, 3)
    return squares.reshape(samples, rows * side, columns * side, -1)


def windows_at_once(window: Sequence[int], device: torch.device) -> int:
    return max(1, (_CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS) // (window[0] * window[1]))


class Segmenter(nn.Module):
    def __init__(self, backbone: VisionTransformer, decoder: Decoder, depths: Sequence[int], window: Sequence[int]):
        """`depths` are the blocks that the decoder reads, from 1. `window` is the patches down and across."""
        super().__init__()
        self.backbone, self.decoder, self.depths, self.window = backbone, decoder, tuple(depths), tuple(window)

    def forward(self, pixels: Tensor) -> Tensor:
        """From one normalised (3, height, width) image of any whole number of patches, to its logits."""
        patch = self.backbone.architecture.patch_size
        grid = [side // patch for side in pixels.shape[1:]]
        windows = (cut(pixels, corner, self.window, patch) for corner in corners(grid, self.window))
        return blended(self.each_window(windows), grid, self.window)

    def each_window(self, windows: Iterator[Tensor]) -> Iterator[Tensor]:
        """The logits of each of these normalised windows, which are taken a batch at a time."""
        batch = windows_at_once(self.window, self.decoder.feature_mean.device)
        while some := list(islice(windows, batch)):
            yield from self.window_logits(torch.stack(some))

    def window_logits(self, pixels: Tensor) -> Tensor:
        tokens, span = self.backbone._embed(pixels, None)
        prefix, found = self.backbone.architecture.prefix_tokens, []
        for depth, block in enumerate(self.backbone.blocks, 1):
            tokens = block(tokens.flatten(0, 1), [span]).view_as(tokens)
            if depth in self.depths:
                found.append(tokens[:, prefix:].unflatten(1, self.window))
        return self.decoder(found, pixels)
