"""A checkpoint's tensors under our names, with the architecture that they describe."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.network import VisionTransformer

_NAMED_IN_A_MESSAGE = 8


@dataclass
class Weights:
    architecture: Architecture
    tensors: dict[str, Tensor]
    """They may be mapped from the file, and keep its type."""
    layout: str
    """Whose layout the checkpoint had: "transformers", "timm", "dinov2" or "dinov3" (which is also ours)."""
    heads: dict[str, Tensor] = field(default_factory=dict)
    """What the checkpoint holds beside the backbone, such as `head.P` or `dino_head.last_layer.weight`."""
    notes: list[str] = field(default_factory=list)
    """What shapes could not tell and was assumed, and any tensor that was filled in. The user must hear of these."""
    folder: Path | None = None
    """The model's folder, which may say how to prepare images; none for a bare file or a training checkpoint."""
    as_found: dict[str, Tensor] = field(default_factory=dict)
    """The backbone under the checkpoint's own names, for a check that must not share our renaming."""

    def model(self, dtype: torch.dtype = torch.float32) -> VisionTransformer:
        """The model in eval mode. It shares memory with `tensors` where their type is `dtype`."""
        model = on_meta(self.architecture)
        model.load_state_dict({name: tensor.to(dtype) for name, tensor in self.tensors.items()}, assign=True)
        return model.eval()


def on_meta(architecture: Architecture) -> VisionTransformer:
    with torch.device("meta"):
        return VisionTransformer(architecture)


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    rest = len(listed) - _NAMED_IN_A_MESSAGE
    return ", ".join(listed[:_NAMED_IN_A_MESSAGE]) + (f" and {rest} more" if rest > 0 else "")


def require_fit(tensors: Mapping[str, Tensor], architecture: Architecture, where: str, cure: str) -> None:
    """Refuse tensors that are not exactly those of `architecture`, and list each kind of fault."""
    heading = f"{where}: the tensors do not fit the vision transformer."
    require_shapes(tensors, on_meta(architecture).state_dict(), heading, cure)


def require_shapes(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor], heading: str, cure: str) -> None:
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "no place for": [name for name in tensors if name not in expected],
        "misshapen": [
            f"{name} is {list(tensors[name].shape)}, not {list(wanted.shape)}"
            for name, wanted in expected.items()
            if name in tensors and tensors[name].shape != wanted.shape
        ],
    }
    if lines := [f"  {kind}: {some_of(names)}" for kind, names in faults.items() if names]:
        raise InputError("\n".join([heading, *lines, cure]))
