"""What a vision transformer's release must compute: the original on the probes, and the head from its formula."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from burnish.data.preprocessing import Preprocessing
from burnish.readers import open_image
from burnish.release.package import Outputs, Probes
from burnish.release.runners.views import Views, ask, blocks_of, joined
from burnish.release.vit.source import Source


def reference_outputs(
    source: Source, probes: Probes, dtype: torch.dtype, *, by_pillow: bool, rounded_to: torch.dtype | None = None
) -> Outputs:
    """`by_pillow` resizes as timm does. transformers uses torchvision, which rounds some pixels the other way."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(rounded_to or tensor.dtype).to(dtype)

    original = source.open_original(source.read())
    _cast_block_by_block(original.model, cast)
    head = {name: cast(tensor) for name, tensor in (source.head or {}).items()}

    def views_of(pixels: Tensor) -> Views:
        cls, patches = original.tokens(pixels.to(dtype))
        return joined(head_by_formula(head, cls) if head else cls, patches)

    preprocessing, pixels = source.preprocessing, None
    if probes.images:
        resized = [
            _by_pillow(path, preprocessing) if by_pillow else preprocessing.resized(open_image(path))
            for path in probes.images
        ]
        pixels = preprocessing.normalised(torch.stack(resized), dtype)
    return {**ask(views_of, original.model, pixels, probes.options)}


def head_by_formula(head: Mapping[str, Tensor], embeddings: Tensor) -> Tensor:
    """e + sum over a of mix(e)_a Q_a (P_a^T e) + shift(e), with none of the released class's code."""

    def two_layers(name: str) -> Tensor:
        hidden = embeddings @ head[f"{name}.0.weight"].T + head[f"{name}.0.bias"]
        hidden = hidden * (1 + torch.erf(hidden / 2**0.5)) / 2
        return hidden @ head[f"{name}.2.weight"].T + head[f"{name}.2.bias"]

    atoms = zip(two_layers("mix").T, head["P"], head["Q"])
    return embeddings + sum(weight[:, None] * (embeddings @ p @ q.T) for weight, p, q in atoms) + two_layers("shift")


def _cast_block_by_block(model: nn.Module, cast: Callable[[Tensor], Tensor]) -> None:
    """A block is cast only while it runs, so that an fp64 pass needs little more memory than the file."""
    resting: list[tuple[Tensor, Tensor]] = []

    def wake(block: nn.Module, inputs: Any) -> None:
        for tensor in (*block.parameters(), *block.buffers()):
            resting.append((tensor, tensor.data))
            tensor.data = cast(tensor.data)

    def rest(block: nn.Module, inputs: Any, output: Any) -> None:
        while resting:
            tensor, stored = resting.pop()
            tensor.data = stored

    in_blocks = set()
    for block, _, _ in blocks_of(model):
        in_blocks |= set(map(id, block.parameters()))
        block.register_forward_pre_hook(wake)
        block.register_forward_hook(rest)
    for parameter in model.parameters():
        if id(parameter) not in in_blocks:
            parameter.data = cast(parameter.data)


def _by_pillow(path: Path, preprocessing: Preprocessing) -> Tensor:
    image, resize, (height, width) = open_image(path), preprocessing.resize, preprocessing.size
    down, across = (
        (resize * side // min(image.size) for side in image.size[::-1]) if isinstance(resize, int) else resize
    )
    image = image.resize((across, down), Image.Resampling(preprocessing.resample))
    left, top = round((across - width) / 2), round((down - height) / 2)
    return torch.from_numpy(np.array(image.crop((left, top, left + width, top + height)))).permute(2, 0, 1)
