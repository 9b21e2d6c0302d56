"""Embedding through an ONNX folder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.data.preprocessing import ImageLike, PillowPreprocessing, Preprocessing
from burnish.errors import InputError, import_extra
from burnish.files import sha256
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder, ImagePass
from burnish.models.vit.network import Tokens
from burnish.runtimes.graph import Graph, opt_out_of_telemetry

_IMAGES_PER_THREAD, _MOST_IMAGES = 24, 256


def images_per_call(graph: Graph) -> int:
    """The threads wait for each other at the end of each."""
    return min(_MOST_IMAGES, _IMAGES_PER_THREAD * graph.threads)


def opened(graph: Graph) -> Graph:
    """Now, so that a damaged file is named as such."""
    opt_out_of_telemetry()
    import_extra("onnxruntime", "onnx", "An ONNX model")
    try:
        graph.open()
    except Exception as error:  # the runtime's errors share no narrower class
        raise InputError(f"Cannot load {graph.path}: {error} Check its folder with `burnish verify`.") from error
    return graph


def digest_of(graph: Graph) -> str:
    """With the weights beside it, which a large one has."""
    return " ".join(sha256(path)[:32] for path in sorted(graph.path.parent.glob(f"{graph.path.name}*")))


@dataclass
class OnnxNetwork:
    graph: Graph

    def outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        return {name: torch.from_numpy(rows) for name, rows in self.graph.rows(pixel_values=pixels.numpy()).items()}

    def __call__(self, pixels: Tensor, class_only: bool = False) -> Tokens:
        outputs = self.outputs(pixels)
        nothing = outputs["cls"][:, None][:, :0]
        return Tokens(outputs["cls"], nothing, outputs.get("patch_tokens", nothing))


class OnnxEncoder(Encoder):
    network: Any

    @classmethod
    def of(cls, folder: Path, machine: Machine) -> "OnnxEncoder":
        network: Any = OnnxNetwork(opened(Graph(folder / "model.onnx", torch.get_num_threads())))
        return cls(network, PillowPreprocessing.of(Preprocessing.from_folder(folder)), machine, str(folder))

    def tokens(
        self, images: Sequence[ImageLike], description: str | None = None, *, class_only: bool = False
    ) -> Iterator[Tokens]:
        if not class_only and "patch_tokens" not in self._shapes:
            raise InputError(f"{self.name} gives one vector for an image, and no patch tokens. Leave the view at cls.")
        return super().tokens(images, description, class_only=class_only)

    def image_pass(self, function: Callable[[Tensor], Any]) -> ImagePass:
        return ImagePass(function, self.preprocessing, self.machine, images_per_call(self.network.graph))

    @property
    def width(self) -> int:
        return self._shapes["cls"][1]

    @property
    def patch_side(self) -> int | None:
        height, width = self.preprocessing.size
        return height if height == width and "patch_tokens" in self._shapes else None

    @property
    def _shapes(self) -> dict[str, list[Any]]:
        return {output.name: output.shape for output in self.network.graph.open().get_outputs()}

    @cached_property
    def _identity(self) -> dict[str, object]:
        return {"graph": digest_of(self.network.graph), "preprocessing": self.preprocessing.as_json()}
