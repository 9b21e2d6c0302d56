"""`Encoding`, through an ONNX folder. An image's row is its unit vector, and then any tokens that questions need."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.data.cache import FeatureCache
from burnish.data.preprocessing import PillowPreprocessing, Preprocessing
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.encoder import EmbeddingPass, ImagePass
from burnish.inference.onnx_backbone import digest_of, images_per_call, opened
from burnish.recipes.vljepa.encoding import Encoding, Rows, in_parts, without_padding
from burnish.runtimes.image_text import ImageTextModel


class OnnxEncoding(Encoding):
    model: Any
    processor: Any

    def __init__(self, folder: Path, machine: Machine) -> None:
        if not (folder / "config.json").is_file():
            raise InputError(f"{folder} holds two towers and no config.json. Write it again with `burnish release`.")
        self._runtime = runtime = ImageTextModel(folder, torch.get_num_threads())
        self.preprocessing, self.machine = PillowPreprocessing.of(Preprocessing.from_folder(folder)), machine
        self.images_at_once = images_per_call(runtime.image_tower)
        config, scale = SimpleNamespace(**runtime.config), torch.tensor([runtime.config["logit_scale"]])
        self.model = SimpleNamespace(config=config, logit_scale=scale, text_decoder=config.text_decoder)
        self.processor = runtime
        shapes = {output.name: output.shape[1:] for output in opened(runtime.image_tower).open().get_outputs()}
        self._width, self._token_shape = config.embedding_width, shapes.get("tokens", [0])
        opened(runtime.text_tower)

    def _image_pass(self, *, lenient: bool = False) -> ImagePass:
        def rows(pixels: Tensor) -> Tensor:
            found = self._runtime.image_tower.rows(pixel_values=pixels.numpy())
            parts = [torch.from_numpy(found[name]).flatten(1) for name in ("embeds", "tokens") if name in found]
            return torch.cat(parts, dim=1)

        return ImagePass(rows, self.preprocessing, self.machine, self.images_at_once, lenient=lenient)

    def _text_pass(self, *, questions: bool) -> EmbeddingPass[list[int]]:
        def batched(ids: Sequence[list[int]]) -> Iterator[list[Tensor]]:
            for part in in_parts(len(ids)):
                found = [outputs["tokens" if questions else "embeds"][0] for outputs in self._runtime.read(ids[part])]
                if questions:
                    length = 1 + self.model.config.max_question_tokens
                    found = [np.pad(tokens, ((0, length - len(tokens)), (0, 0))) for tokens in found]
                yield [torch.from_numpy(np.stack(found))]

        return EmbeddingPass(lambda rows: rows, batched, self.machine)

    @cached_property
    def image_cache(self) -> FeatureCache:
        identity = {"graph": digest_of(self._runtime.image_tower), **self.preprocessing.as_json()}
        return FeatureCache("image features by ONNX", identity, (self._width + int(np.prod(self._token_shape)),))

    @cached_property
    def y_identity(self) -> dict[str, object]:
        return {"graph": digest_of(self._runtime.text_tower)}

    def text_cache(self, *, questions: bool = False) -> FeatureCache:
        config = self.model.config
        shape = (1 + config.max_question_tokens, config.text_width) if questions else (self._width,)
        return FeatureCache(f"{'question' if questions else 'text'} features by ONNX", self.y_identity, shape)

    def predictions(self, visual: Rows | Iterator[Tensor]) -> Tensor:
        batches = visual if isinstance(visual, Iterator) else (visual[part] for part in in_parts(len(visual)))
        return functional.normalize(torch.cat([batch[:, : self._width] for batch in batches]), dim=1)

    def answers(self, visual: Rows, questions: Rows, asked: np.ndarray) -> Tensor:
        found = []
        for images, own in (asked[part].T for part in in_parts(len(asked))):
            seen = visual[images][:, self._width :].unflatten(1, self._token_shape)
            batches = [
                {"image_tokens": image[None].numpy(), "question_tokens": without_padding(question[None]).numpy()}
                for image, question in zip(seen, questions[own])
            ]
            found += [outputs["embeds"] for outputs in self._runtime.answerer.each(batches)]
        return torch.from_numpy(np.concatenate(found))

    def targets(self, ids: Sequence[list[int]], vectors: Rows | None = None) -> Tensor:
        return functional.normalize(self.texts(ids) if vectors is None else vectors[:], dim=1)

    def written(self, vectors: Tensor) -> list[str]:
        return self._runtime.write(functional.normalize(vectors.float(), dim=1).numpy())
