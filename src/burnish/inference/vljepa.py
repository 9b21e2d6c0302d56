"""What a loaded image-text model can do."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from burnish.config.resolve import resolve
from burnish.config.vljepa import VLJepaSettings
from burnish.console import progress
from burnish.data.pixels import ImageLike
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.images import Images, listed
from burnish.inference.vljepa_encoding import Encoding
from burnish.readers import image_digests


class ImageTextModel:
    recipe = "vljepa"

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    def embed(self, images: Images, view: str = "cls") -> np.ndarray:
        """Unit vectors in the shared space, one row for each image."""
        if view != "cls":
            raise InputError(f'The view "{view}" is for backbones. An image-text model has one vector for each image.')
        _, items = listed(images)
        with progress("Embedding", len(items)) as advance:
            batches = (tokens for tokens in self.encoding.visual_batches(items) if advance(len(tokens)) is None)
            return self.encoding.predictions(batches).numpy()

    def embed_texts(self, texts: str | Sequence[str]) -> np.ndarray:
        """Unit vectors in the same space, one row for each text."""
        return self._text_vectors([texts] if isinstance(texts, str) else list(texts)).numpy()

    def search(self, images: Images, query: str | Path | Image.Image, top: int = 10) -> list[dict[str, Any]]:
        """The images nearest to a text, or to an example image, best first. `score` is the cosine."""
        is_text = isinstance(query, str) and not (Path(query).suffix and os.path.isfile(query))
        wanted = self._text_vectors([str(query)]) if is_text else self._image_vectors([query])
        names, items = listed(images)
        scores = self._image_vectors(items) @ wanted[0]
        best = scores.argsort(descending=True, stable=True)[:top].tolist()
        return [{"path": names[position], "score": float(scores[position])} for position in best]

    def classify(self, images: Images, labels: Sequence[str], template: str = "{}") -> list[dict[str, Any]]:
        """Each image's nearest label. `score` is its softmax share among the labels given."""
        if isinstance(labels, str) or len(set(labels)) < 2:
            raise InputError("Give two labels or more to choose from, such as: cat,dog")
        if "{}" not in template:
            raise InputError(f'The template "{template}" has no {{}} for the label. Try "a photo of {{}}".')
        labels = list(dict.fromkeys(labels))
        texts = self._text_vectors([template.replace("{}", label) for label in labels])
        names, items = listed(images)
        scale = self.encoding.model.logit_scale.detach().exp().cpu()
        shares, chosen = (scale * self._image_vectors(items) @ texts.T).softmax(dim=1).max(dim=1)
        return [
            {"path": name, "text": labels[label], "score": share}
            for name, label, share in zip(names, chosen.tolist(), shares.tolist())
        ]

    def _image_vectors(self, items: list[ImageLike]) -> Tensor:
        """Files go through the feature cache, so a second search over them, or one after training, is quick."""
        if any(isinstance(item, Image.Image) for item in items):
            return self.encoding.predictions(self.encoding.visual_batches(items))
        paths = [os.path.abspath(str(item)) for item in items]
        return self.encoding.predictions(self.encoding.cached_images(paths, image_digests(paths)))

    def _text_vectors(self, texts: list[str]) -> Tensor:
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError("A text is empty. Give some words.")
        return self.encoding.targets(self.encoding.text_vectors(self.encoding.processor.token_ids(texts)))


def load(folder: Path, machine: Machine) -> ImageTextModel:
    """A release, or a stock SigLIP or CLIP, which is the same thing with no correction."""
    settings = resolve("vljepa", overrides={"model": str(folder)})
    assert isinstance(settings, VLJepaSettings)
    return ImageTextModel(Encoding.from_settings(settings, machine))
