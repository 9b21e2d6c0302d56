"""What the user says about a checkpoint, checked before any work."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from burnish.config.resolve import build
from burnish.config.shared import Section
from burnish.config.vit import ViTSettings
from burnish.errors import InputError

if TYPE_CHECKING:
    from burnish.release.vit.source import Statements


class _Settings(Section):
    vit: ViTSettings = ViTSettings()


def statements_from(
    arch: str | None,
    image_size: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    resize: str | None,
    settings: Mapping[str, Any] | None,
) -> "Statements":
    if image_size is not None and image_size < 1:
        raise InputError(f"--image-size is {image_size}. Give a number of pixels, such as 224.")
    if resize not in (None, "crop", "squash"):
        raise InputError(f'There is no --resize "{resize}". Choose crop or squash.')
    vit = build(_Settings, [("", settings or {})]).vit.model_dump(exclude_none=True)
    mean, std = _per_channel("--mean", mean), _per_channel("--std", std)
    if std and min(std) <= 0:
        raise InputError(f"--std is {list(std)}. Give numbers above 0.")

    from burnish.release.vit.source import Statements

    return Statements(arch, image_size, mean, std, resize, vit)


def _per_channel(flag: str, values: Sequence[float] | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    if len(values) not in (1, 3) or not all(math.isfinite(value) and abs(value) <= 1 for value in values):
        raise InputError(
            f"{flag} is {list(values)}. Give one number, or one each for red, green and blue, "
            "for pixels that run from 0 to 1."
        )
    return tuple(map(float, values)) * (3 // len(values))
