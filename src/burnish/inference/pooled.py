"""Embedding with a backbone of which only the pooled vector is known, such as a ResNet."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from burnish.data.cache import weights_digest
from burnish.data.preprocessing import ImageLike, Preprocessing
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder, ImagePass, images_at_once
from burnish.models.split import SplitBackbone
from burnish.models.vit.network import Tokens


class _AsTokens(nn.Module):
    def __init__(self, backbone: SplitBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor, class_only: bool = True) -> Tokens:
        pooled = self.backbone(pixels)
        return Tokens(pooled, pooled[:, None][:, :0], pooled[:, None][:, :0])


class PooledEncoder(Encoder):
    """The pooled vector stands where a vision transformer has its class token."""

    network: Any

    @classmethod
    def of(cls, backbone: SplitBackbone, preprocessing: Preprocessing, machine: Machine, name: str) -> "PooledEncoder":
        backbone.size = preprocessing.size
        network: Any = _AsTokens(backbone).eval()
        return cls(network, preprocessing, machine, name)

    def tokens(
        self, images: Sequence[ImageLike], description: str | None = None, *, class_only: bool = False
    ) -> Iterator[Tokens]:
        if not class_only:
            raise InputError(f"{self.name} gives one vector for an image, and no patch tokens. Leave the view at cls.")
        return super().tokens(images, description, class_only=True)

    def image_pass(self, function: Callable[[Tensor], Any]) -> ImagePass:
        return ImagePass(function, self.preprocessing, self.machine, images_at_once(self.preprocessing, self.machine))

    @property
    def patch_side(self) -> None:
        return None

    @cached_property
    @torch.no_grad()
    def width(self) -> int:  # type: ignore[override]
        return self.network(self.network.backbone.blank(1)).cls.shape[1]

    @cached_property
    def _identity(self) -> dict[str, object]:
        return {
            "weights": weights_digest(self.network),
            "architecture": self.network.backbone.description(),
            "preprocessing": self.preprocessing.as_json(),
            "precision": f"{self.machine.device.type} {self.machine.precision}",
        }
