"""What a backbone's examples carry so that the report can draw its features: a map, neighbours and patch colours."""

import base64
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from burnish.metrics.neighbours import nearest

_MAPPED, _WITH_NEIGHBOURS, _NEIGHBOURS = 1000, 300, 5


class LabelledImage(Protocol):
    """Such as a `Record`: an image's file, the name that the user knows it by, and its label."""

    @property
    def image(self) -> str | None: ...
    @property
    def name(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


def embedding_views(
    images: Sequence[LabelledImage],
    vectors: Tensor,
    bank: Sequence[LabelledImage] = (),
    bank_vectors: Tensor | None = None,
) -> list[dict[str, Any]]:
    """For each image its `file` and `label`, and for the first ones a `point` on a map and their `neighbours`.

    Neighbours come from the bank, or without one from the other images.
    """
    views: list[dict[str, Any]] = [{"file": each.image, "label": each.label} for each in images]
    points = principal_components(functional.normalize(vectors[:_MAPPED].float(), dim=1), 2)
    for view, point in zip(views, points.tolist()):
        view["point"] = [float(f"{value:.4g}") for value in point]

    others = bank or images
    found = nearest(vectors[:_WITH_NEIGHBOURS], bank_vectors if bank else vectors, _NEIGHBOURS + 1)[1]
    for own, (view, rows) in enumerate(zip(views, found.tolist())):
        kept = [others[row] for row in rows if bank or row != own][:_NEIGHBOURS]
        view["neighbours"] = [{"file": each.image, "label": each.label} for each in kept]
    return views


def patch_view(patches: Tensor, columns: int) -> dict[str, Any]:
    """One image's patch tokens, row by row, as a picture whose red, green and blue are their principal components."""
    components = principal_components(patches, 3)
    low, high = components.quantile(0.02, dim=0), components.quantile(0.98, dim=0)
    colours = ((components - low) / (high - low).clamp_min(1e-12)).clamp(0, 1).mul(255).round().byte()
    return {"size": [columns, len(patches) // columns], "rgb": base64.b64encode(colours.numpy().tobytes()).decode()}


def principal_components(rows: Tensor, count: int) -> Tensor:
    """Each row along the `count` directions of most variance. Directions that the rows do not have give zeros."""
    rows = rows.detach().cpu().double().nan_to_num(0, 0, 0)  # a ruined model is still shown
    left, lengths, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    components = (left * lengths)[:, :count]
    # A direction's sign is arbitrary. Putting the longer tail first keeps like features in like colours.
    components *= torch.where(components.pow(3).sum(0) < 0, -1, 1)
    return functional.pad(components, (0, count - components.shape[1]))
