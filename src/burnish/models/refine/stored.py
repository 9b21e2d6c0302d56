"""Finding a refine head beside a checkpoint's backbone."""

from collections.abc import Mapping

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.models.refine.refine_head import RefineHead
from burnish.models.vit.weights import Weights, require_shapes

PREFIX = "head."
_OWN_NAMES = tuple(PREFIX + name for name in ("P", "Q", "mix.", "shift."))


def take_head(weights: Weights, where: str) -> dict[str, Tensor] | None:
    """Take the head's tensors out of `weights.heads`. timm's classifier has the same prefix, and stays."""
    if not any(name.startswith(_OWN_NAMES) for name in weights.heads):
        return None
    found = {name: weights.heads.pop(name) for name in list(weights.heads) if name.startswith(PREFIX)}
    with torch.device("meta"):
        expected = RefineHead(weights.architecture.embed_dim, *_sizes(found, where)).state_dict(prefix=PREFIX)
    require_shapes(found, expected, f"{where}: the tensors do not fit the refine head.", "Is the file whole?")
    return {name.removeprefix(PREFIX): tensor for name, tensor in found.items()}


def _sizes(found: Mapping[str, Tensor], where: str) -> tuple[int, int, int]:
    """Atoms, rank and hidden width, each from either of two tensors, so that the lack of one can be listed."""

    def either(dimensions: int, *names: str) -> torch.Size:
        for name in names:
            if name in found and found[name].ndim == dimensions:
                return found[name].shape
        raise InputError(f"{where} has part of a refine head, but no usable {' or '.join(names)}. Is the file whole?")

    atoms, _, rank = either(3, "head.P", "head.Q")
    return atoms, rank, either(2, "head.mix.0.weight", "head.shift.0.weight")[0]
