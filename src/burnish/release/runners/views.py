"""What is asked of a vision transformer. The release and the reference are both asked through this file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

INSIDE = "inside: "
"""Outputs with this prefix decide nothing. They say where a failure begins."""

_NORMS = (("norm1", "norm2"), ("layernorm_before", "layernorm_after"))


class Views(NamedTuple):
    cls: Tensor
    cls_mean: Tensor
    patches: Tensor | None
    default: Tensor | None = None
    """What a plain call gives, where the views come from a method of their own. It must be one of them."""


def ask(
    views_of: Callable[[Tensor], Views], model: nn.Module | None, pixels: Tensor | None, options: dict[str, Any]
) -> dict[str, Tensor]:
    """Noise comes before the images, so that a fault in the model is told from one in the preprocessing.

    `pixels` are the probe images, or none where there is no preprocessing to check.
    """
    # RandomState's stream is frozen, so every version of NumPy draws the same noise.
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal((3, 3, *options["size"]))).float()
    outputs = {} if pixels is None else {"pixels": pixels}
    with _watching(model) as inside:
        on_noise = views_of(noise[:1])
    batch = noise if pixels is None else pixels
    outputs |= _named(on_noise, "noise alone") | _named(views_of(batch), "a batch")
    alone = views_of(batch[-1:])
    default = alone.cls if alone.default is None else alone.default[:, : alone.cls.shape[1]]
    outputs["default output, one image alone"] = default
    if options.get("other_size"):
        height, width = options["other_size"]
        outputs |= _named(views_of(noise[:1, :, :height, :width]), "another size")

    if on_noise.patches is not None:
        inside["the final norm"] = on_noise.patches[:, -1]
    inside["the head on the class token"] = on_noise.cls
    inside["the mean of the patch tokens"] = on_noise.cls_mean
    return outputs | {INSIDE + name: value for name, value in inside.items()}


def last_patches(tokens: Tensor, pixels: Tensor, patch_size: int) -> Tensor:
    return tokens[:, -(pixels.shape[2] // patch_size) * (pixels.shape[3] // patch_size) :]


def joined(cls: Tensor, patches: Tensor) -> Views:
    return Views(cls, torch.cat([cls, patches.mean(dim=1)], dim=1), patches)


def blocks_of(model: nn.Module) -> list[tuple[nn.Module, nn.Module, nn.Module]]:
    """Each transformer block with its two norms, whose names every library shares."""
    return [
        (module, getattr(module, first), getattr(module, second))
        for module in model.modules()
        for first, second in _NORMS
        if hasattr(module, first) and hasattr(module, second)
    ]


def _named(views: Views, case: str) -> dict[str, Tensor]:
    named = {"cls": views.cls, "cls_mean": views.cls_mean, "patch tokens": views.patches}
    return {f"{name}, {case}": value for name, value in named.items() if value is not None}


@contextmanager
def _watching(model: nn.Module | None) -> Iterator[dict[str, Tensor]]:
    """A digest of one image's stream, after the embeddings and after each half of each block."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, *values: Any) -> None:
        stream = values[-1][0] if isinstance(values[-1], tuple) else values[-1]
        tokens = stream.reshape(-1, stream.shape[-1])
        uneven = torch.arange(len(tokens), dtype=torch.float64).cos().to(tokens) / len(tokens) ** 0.5
        seen.setdefault(name, torch.stack([tokens[0], uneven @ tokens]))  # a change in any token shows in the second

    hooks = []
    for number, (block, first, second) in enumerate(blocks_of(model) if model else []):
        if not number:
            hooks.append(first.register_forward_pre_hook(partial(keep, "the patch, position and prefix embeddings")))
        hooks.append(second.register_forward_pre_hook(partial(keep, f"block {number}, attention")))
        hooks.append(block.register_forward_hook(partial(keep, f"block {number}, feed-forward")))
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()
