"""Running a VL-JEPA's encoders over many images and texts, directly or through the feature cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.data.cache import CachedRows, FeatureCache, weights_digest
from burnish.data.preprocessing import ImageLike, Preprocessing
from burnish.hardware import Machine
from burnish.inference.encoder import EmbeddingPass, ImagePass
from burnish.models.pretrained import local_folder
from burnish.models.vljepa.hubs import IMAGE, TEXT
from burnish.readers.intensity import Intensity
from burnish.recipes.vljepa.build import Assembled, assemble, encoder_names, is_continued, load_release
from burnish.recipes.vljepa.settings import RANDOM, ModelSettings

_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 1024, 16384
_VECTORS_AT_ONCE = 256
_TEXTS_WRITTEN_AT_ONCE = 64

Rows = Tensor | CachedRows


class Encoding:
    def __init__(self, assembled: Assembled, preprocessing: Preprocessing, machine: Machine) -> None:
        self.model, self.processor, self.is_aligned = assembled.model, assembled.processor, assembled.is_aligned
        self.preprocessing, self.machine = preprocessing, machine
        # On a CPU a few images keep the activations in its caches.
        self.images_at_once = max(8, torch.get_num_threads()) if machine.device.type == "cpu" else 64
        self.model.to(machine.device)

    @classmethod
    def from_settings(cls, settings: ModelSettings, machine: Machine, texts: Sequence[str] = ()) -> "Encoding":
        if settings.model and is_continued(settings.model):
            return cls(load_release(settings.model), Preprocessing.from_folder(local_folder(settings.model)), machine)
        name = encoder_names(settings)[0]
        own = Preprocessing(224) if name == RANDOM else Preprocessing.from_folder(local_folder(name))
        size = settings.x_encoder.image_size or max(own.size)
        preprocessing = replace(own, resize=(size, size), crop=None)  # a caption may speak of what a crop cuts off
        return cls(assemble(settings, preprocessing.image_processor(), texts), preprocessing, machine)

    def show_images_by(self, intensity: Intensity) -> None:
        """In place of what the starting model was trained with."""
        if intensity != self.preprocessing.intensity:
            self.preprocessing = replace(self.preprocessing, intensity=intensity)
            self.processor.image_processor = self.preprocessing.image_processor()

    def _image_pass(self, *, lenient: bool = False) -> ImagePass:
        tokens = self.model.visual_tokens
        return ImagePass(tokens, self.preprocessing, self.machine, self.images_at_once, lenient=lenient)

    def _text_pass(self, *, questions: bool) -> EmbeddingPass[list[int]]:
        function = self.question_rows if questions else self.model.text_vectors
        return EmbeddingPass(function, self.text_batches, self.machine)

    def text_batches(self, ids: Sequence[list[int]]) -> Iterator[list[Tensor]]:
        """Tokens and their mask. The texts should come by falling length."""
        budget, start = _CPU_BATCH_TOKENS if self.machine.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS, 0
        while start < len(ids):
            length = self.processor.max_text_tokens if self.processor.fixed_length else len(ids[start])
            stop = start + max(1, budget // max(1, length))
            yield [torch.tensor(rows) for rows in self.processor.pad(list(ids[start:stop])).values()]
            start = stop

    def question_rows(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.model.question_tokens(ids, mask)
        return functional.pad(tokens, (0, 0, 0, 1 + self.model.config.max_question_tokens - tokens.shape[1]))

    @cached_property
    def image_cache(self) -> FeatureCache:
        """For the X-encoder's weights as they are when this is first asked for."""
        config = self.model.config
        identity = {
            **self._identity(self.model.x_encoder),
            "pooling": config.image_pooling,
            **self.preprocessing.as_json(),
        }
        name = f"image features of {config.vision_config.model_type}"
        return FeatureCache(name, identity, (1 + config.grid**2, config.image_width))

    @cached_property
    def y_identity(self) -> dict[str, object]:
        return {**self._identity(self.model.y_encoder), "pooling": self.model.config.text_pooling}

    def text_cache(self, *, questions: bool = False) -> FeatureCache:
        config = self.model.config
        shape = (1 + config.max_question_tokens, config.text_width) if questions else (config.text_width,)
        name = f"{'question' if questions else 'text'} features of {config.text_config.model_type}"
        return FeatureCache(name, self.y_identity, shape)

    def _identity(self, encoder: torch.nn.Module) -> dict[str, object]:
        return {"weights": weights_digest(encoder), "precision": self.machine.precision, **maths_of(encoder)}

    def cached_images(self, paths: Sequence[str], digests: Sequence[str]) -> CachedRows:
        return self._image_pass().cached_files(paths, digests, self.image_cache, "Encoding images")

    def cached_texts(self, ids: Sequence[list[int]], *, questions: bool = False) -> CachedRows:
        ordered, places = longest_first(ids)
        keys, cache = [text_key(text) for text in ordered], self.text_cache(questions=questions)
        description = "Encoding questions" if questions else "Encoding texts"
        return self._text_pass(questions=questions).cached_rows(ordered, keys, cache, description).subset(places)

    def texts(self, ids: Sequence[list[int]], *, questions: bool = False) -> Tensor:
        """What `cached_texts` holds, from the Y-encoder as it now is."""
        ordered, places = longest_first(ids)
        return self._text_pass(questions=questions).rows(ordered)[places]

    def images(self, images: Sequence[ImageLike], *, lenient: bool = False) -> Tensor:
        """What `cached_images` holds, from the X-encoder as it now is."""
        return self._image_pass(lenient=lenient).rows(images)

    def visual_batches(self, images: Sequence[ImageLike], description: str | None = None) -> Iterator[Tensor]:
        """The same, batch by batch on the device, for more images than memory would hold."""
        return (tokens.float() for tokens in self._image_pass().batches(images, description))

    def predictions(self, visual: Rows | Iterator[Tensor]) -> Tensor:
        """Unit vectors, on the CPU, as from the next two."""
        batches = visual if isinstance(visual, Iterator) else (visual[part] for part in in_parts(len(visual)))
        return self._through(self.model.predictor, IMAGE, ((batch,) for batch in batches))

    def answers(self, visual: Rows, questions: Rows, asked: np.ndarray) -> Tensor:
        """Each row of `asked` names an image and a question."""
        parts = (asked[part].T for part in in_parts(len(asked)))
        return self._through(
            self.model.predictor, IMAGE, ((visual[i], without_padding(questions[q])) for i, q in parts)
        )

    def targets(self, ids: Sequence[list[int]], vectors: Rows | None = None) -> Tensor:
        """`vectors` are the Y-encoder's for these texts, if they are at hand."""
        found = self.texts(ids) if vectors is None else vectors
        pad = self.processor.tokenizer.pad_token_id
        return self._through(
            self.model.target_head, TEXT, ((found[p], padded(ids[p], pad)) for p in in_parts(len(ids)))
        )

    @torch.no_grad()
    def _through(self, head: torch.nn.Module, side: int, batches: Iterator[tuple[Tensor, ...]]) -> Tensor:
        head.eval()
        outputs = (head(*(tensor.to(self.machine.device) for tensor in batch)) for batch in batches)
        return functional.normalize(torch.cat([self.model.corrected(each, side).cpu() for each in outputs]), dim=1)

    def written(self, vectors: Tensor) -> list[str]:
        decoder = self.model.text_decoder
        assert decoder is not None
        batches = (decoder.write(part.to(self.machine.device)) for part in vectors.split(_TEXTS_WRITTEN_AT_ONCE))
        return [text for ids in batches for text in self.processor.batch_decode(ids)]


def maths_of(encoder: Any) -> dict[str, Any]:
    """What decides its outputs, beside its weights."""
    return {key: value for key, value in encoder.config.to_dict().items() if key.endswith(("_act", "_eps", "_heads"))}


def padded(ids: Sequence[list[int]], pad_id: int, length: int | None = None) -> Tensor:
    rows = np.full((len(ids), length or max(1, *map(len, ids))), pad_id)
    for row, tokens in zip(rows, ids):
        row[: len(tokens)] = tokens
    return torch.from_numpy(rows).long()


def without_padding(question_tokens: Tensor) -> Tensor:
    return question_tokens[:, : max(1, int(question_tokens.ne(0).any(dim=2).any(dim=0).sum()))]


def in_parts(count: int) -> Iterator[slice]:
    return (slice(start, start + _VECTORS_AT_ONCE) for start in range(0, count, _VECTORS_AT_ONCE))


def text_key(ids: list[int]) -> str:
    """Texts are the same where the encoder cannot tell them apart."""
    return ",".join(map(str, ids))


def longest_first(ids: Sequence[list[int]]) -> tuple[list[list[int]], np.ndarray]:
    """The texts by falling length, and the place that each has there."""
    order = np.argsort([-len(row) for row in ids], kind="stable")
    return [ids[at] for at in order], np.argsort(order)
