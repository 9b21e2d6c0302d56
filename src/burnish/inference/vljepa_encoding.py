"""Running a VL-JEPA's encoders over many images and texts, directly or through the feature cache."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from burnish.config.vljepa import RANDOM, VLJepaSettings
from burnish.data.cache import CachedRows, FeatureCache, cached_image_rows, weights_digest
from burnish.data.pixels import ImageLike, Preprocessing, pixel_batches
from burnish.hardware import Machine
from burnish.models.pretrained import local_folder
from burnish.models.vljepa.build import Assembled, assemble, encoder_names, load_release
from burnish.models.vljepa.encoders import model_type

_TEXT_TOKENS_AT_ONCE = {"cpu": 1024, "other": 16384}
_VECTORS_AT_ONCE = 512


class Encoding:
    def __init__(self, assembled: Assembled, preprocessing: Preprocessing, machine: Machine) -> None:
        self.model, self.processor, self.is_aligned = assembled.model, assembled.processor, assembled.is_aligned
        self.preprocessing, self.machine = preprocessing, machine
        # On a CPU a few images keep the activations in its caches.
        self.images_at_once = max(4, torch.get_num_threads()) if machine.device.type == "cpu" else 64
        self.model.to(machine.device)

    @classmethod
    def from_settings(cls, settings: VLJepaSettings, machine: Machine, texts: Sequence[str] = ()) -> "Encoding":
        if settings.model and model_type(settings.model) == "vljepa":
            return cls(load_release(settings.model), Preprocessing.from_folder(local_folder(settings.model)), machine)
        name = encoder_names(settings)[0]
        own = Preprocessing(224) if name == RANDOM else Preprocessing.from_folder(local_folder(name))
        size = settings.x_encoder.image_size or max(own.size)
        preprocessing = replace(own, resize=(size, size), crop=None)  # a caption may speak of what a crop cuts off
        return cls(assemble(settings, preprocessing.image_processor(), texts), preprocessing, machine)

    def visual_batches(self, images: Sequence[ImageLike], *, lenient: bool = False) -> Iterator[Tensor]:
        for pixels in pixel_batches(images, self.preprocessing, self.images_at_once, lenient=lenient):
            with torch.no_grad(), self.machine.autocast():
                tokens = self.model.visual_tokens(self.preprocessing.normalised(pixels.to(self.machine.device)))
            yield tokens.float()

    def text_batches(self, ids: Sequence[list[int]]) -> Iterator[Tensor]:
        """In the order given, which should be by falling length."""
        budget = _TEXT_TOKENS_AT_ONCE.get(self.machine.device.type, _TEXT_TOKENS_AT_ONCE["other"])
        start = 0
        while start < len(ids):
            length = self.processor.max_text_tokens if self.processor.fixed_length else len(ids[start])
            stop = start + max(1, budget // max(1, length))
            padded = self.processor.pad(list(ids[start:stop]))
            inputs = {name: torch.tensor(rows, device=self.machine.device) for name, rows in padded.items()}
            with torch.no_grad(), self.machine.autocast():
                vectors = self.model.text_vectors(**inputs)
            yield vectors.float()
            start = stop

    @cached_property
    def image_cache(self) -> FeatureCache:
        """For the X-encoder's weights as they are when this is first asked for."""
        config = self.model.config
        identity = {
            **self._identity(self.model.x_encoder),
            "pooling": config.image_pooling,
            **asdict(self.preprocessing),
        }
        name = f"image features of {config.vision_config.model_type}"
        return FeatureCache(name, identity, (1 + config.grid**2, config.image_width))

    @cached_property
    def text_cache(self) -> FeatureCache:
        config = self.model.config
        identity = {**self._identity(self.model.y_encoder), "pooling": config.text_pooling}
        return FeatureCache(f"text features of {config.text_config.model_type}", identity, (config.text_width,))

    def _identity(self, encoder: torch.nn.Module) -> dict[str, object]:
        config = encoder.config.to_dict()  # type: ignore[operator, union-attr]
        maths = {key: value for key, value in config.items() if key.endswith(("_act", "_eps", "_heads"))}
        return {"weights": weights_digest(encoder), "precision": self.machine.precision, **maths}

    def cached_images(self, paths: Sequence[str], digests: Sequence[str]) -> CachedRows:
        return cached_image_rows(self.image_cache, paths, digests, self.visual_batches)

    def cached_texts(self, ids: Sequence[list[int]]) -> CachedRows:
        order = _longest_first(ids)
        rows = self.text_cache.rows(
            [text_key(ids[i]) for i in order],
            lambda missing: self.text_batches([ids[order[i]] for i in missing]),
            "Encoding texts",
        )
        return rows.subset(np.argsort(order))

    def text_vectors(self, ids: Sequence[list[int]]) -> Tensor:
        order = _longest_first(ids)
        return torch.cat(list(self.text_batches([ids[i] for i in order])))[np.argsort(order)]

    def predictions(self, visual: Iterator[Tensor] | CachedRows) -> Tensor:
        """Unit vectors, on the CPU."""
        return self._through(self.model.predictor, visual)

    def targets(self, vectors: Tensor | CachedRows) -> Tensor:
        batches = iter(vectors.split(_VECTORS_AT_ONCE)) if isinstance(vectors, Tensor) else vectors
        return self._through(self.model.target_head, batches)

    @torch.no_grad()
    def _through(self, head: torch.nn.Module, inputs: Iterator[Tensor] | CachedRows) -> Tensor:
        batches = inputs.batches(_VECTORS_AT_ONCE) if isinstance(inputs, CachedRows) else inputs
        head.eval()
        outputs = [head(batch.to(self.machine.device)).cpu() for batch in batches]
        return torch.nn.functional.normalize(torch.cat(outputs), dim=1)


def text_key(ids: list[int]) -> str:
    """Texts are the same where the encoder cannot tell them apart."""
    return ",".join(map(str, ids))


def _longest_first(ids: Sequence[list[int]]) -> np.ndarray:
    return np.argsort([-len(row) for row in ids], kind="stable")
