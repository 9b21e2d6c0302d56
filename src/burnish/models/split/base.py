"""What partial tuning asks of a backbone."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from burnish.errors import InputError


class SplitBackbone(nn.Module, ABC):
    """`tail(front(pixels))` is the whole backbone. The front never changes, so its activations can be cached."""

    cut: int
    """The blocks in the front. With 0 the embedding trains too, and the front passes the pixels on."""
    size: tuple[int, int]
    """The (height, width) of the images."""
    droppable_tokens = 0
    """How many of the front's last tokens are patches, of which `tail` can do with some."""

    def __init__(self, folder: Path | None) -> None:
        """`folder` is the model's own, which may say how to prepare images."""
        super().__init__()
        self.folder = folder

    @abstractmethod
    def all_blocks(self) -> list[nn.Module]:
        """In the order in which they run."""

    @abstractmethod
    def front(self, pixels: Tensor) -> Tensor:
        """From normalised pixels to what the first block of the tail takes."""

    @abstractmethod
    def tail(self, activations: Tensor, kept: Tensor | None = None) -> Tensor:
        """(samples, width): the vector that the model's own classifier reads. `kept`, (samples, k), picks patches."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """All that decides the outputs beside the weights, for the identity of a cache."""

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tail(self.front(pixels))

    def tail_blocks(self) -> list[nn.Module]:
        return self.all_blocks()[self.cut :]

    def split(self, tuned_blocks: int, size: tuple[int, int]) -> None:
        """Let the last blocks train, with all that follows them, and freeze the rest."""
        depth = len(self.all_blocks())
        if not 0 <= tuned_blocks <= depth:
            raise InputError(f"This model has {depth} blocks, so {tuned_blocks} cannot be tuned. Give {depth} at most.")
        self.cut, self.size = depth - tuned_blocks, size
        self.eval().requires_grad_(True)
        with torch.enable_grad():
            activations = self.front(self.blank(1))
            in_front = parameters_behind(activations)
            trained = parameters_behind(self.tail(activations.detach())) - in_front
        for parameter in self.parameters():
            parameter.requires_grad_(tuned_blocks > 0 and parameter in trained)

    def train(self, mode: bool = True) -> "SplitBackbone":
        """The front has no dropout. Batch norms keep their statistics, so that a sample's loss is its own."""
        super().train(False)
        for block in self.tail_blocks() if mode else ():
            for module in block.modules():
                module.training = not isinstance(module, _BatchNorm)
        self.training = mode
        return self

    def blank(self, samples: int) -> Tensor:
        return next(self.parameters()).new_zeros(samples, 3, *self.size)

    def _with_patches(self, tokens: Tensor, kept: Tensor) -> Tensor:
        """Of (samples, tokens, width), the tokens before the patches, and the `kept` patches."""
        prefix = tokens.shape[1] - self.droppable_tokens
        return torch.cat([tokens[:, :prefix], tokens[:, prefix:].take_along_dim(kept[:, :, None], dim=1)], dim=1)


def parameters_behind(output: Tensor) -> set[Tensor]:
    """Those that `output` was computed from, by its graph."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
