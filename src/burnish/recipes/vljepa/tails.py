"""The encoders' last blocks, which train from cached activations while the rest stands still."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.data.cache import CachedRows, FeatureCache, weights_digest
from burnish.engine.task import layers_of
from burnish.errors import InputError
from burnish.inference.activations import FrontInputs, FrozenFront
from burnish.inference.encoder import EmbeddingPass
from burnish.models.split import SplitStock
from burnish.models.split.base import parameters_behind
from burnish.models.vljepa.modeling_vljepa import on_grid, text_vectors, visual_tokens
from burnish.recipes.vljepa.encoding import Encoding, Rows, longest_first, maths_of, text_key

_FEWEST_PATCHES = 48


def trained_parts(module: nn.Module) -> nn.Module:
    """The very submodules that train, under their own names, and nothing else: what a checkpoint must hold."""
    if all(parameter.requires_grad for parameter in module.parameters()):
        return module
    parts = nn.Module()
    for name, child in module.named_children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            parts.add_module(name, trained_parts(child))
    return parts


class _SplitImageEncoder(SplitStock):
    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding.model.x_encoder, Path(encoding.model.config.vision_config.model_type))
        self._config = encoding.model.config

    def description(self) -> dict[str, Any]:
        return {"pooling": self._config.image_pooling, **maths_of(self.model)}

    def pooled(self, pixels: Tensor) -> Tensor:
        return visual_tokens(self.model, self._config, pixels)[:, 0]

    def tokens(self, activations: Tensor, kept: Tensor | None = None) -> Tensor:
        """The visual tokens. With `kept`, each cell of the grid is the mean of those of its patches that are left."""
        if self.cut == 0:
            return visual_tokens(self.model, self._config, activations)
        if kept is None:
            # Where patches can be dropped, the blocks are alike, and none needs what the earlier ones did to sizes.
            with _given(self.tail_blocks(), self.model if self.droppable_tokens else nn.Module(), activations):
                return visual_tokens(self.model, self._config, self.blank(1))
        with _given(self.tail_blocks(), self.model, self._with_patches(activations, kept)):
            outputs = self.model(pixel_values=self.blank(1))
        hidden = outputs.last_hidden_state
        summary = outputs.pooler_output if self._config.image_pooling == "pooler" else hidden[:, 0]
        is_patch = functional.one_hot(kept, self.droppable_tokens).mT.to(hidden.dtype)
        weights = on_grid(is_patch, self._config.grid)
        cells = weights / weights.sum(dim=2, keepdim=True).clamp(min=1e-6) @ hidden[:, -kept.shape[1] :]
        return torch.cat([summary[:, None], cells], dim=1)


class ImageTail:
    def __init__(self, encoding: Encoding, blocks: int, gigabytes: float) -> None:
        self._encoding, self.split = encoding, _SplitImageEncoder(encoding)
        self.split.split(min(blocks, len(self.split.all_blocks())), encoding.preprocessing.size)
        self.front = FrozenFront(self.split, encoding.preprocessing, encoding.machine, "image encoder")
        self.parts, self.most_cached = trained_parts(encoding.model.x_encoder), self.front.fitting(gigabytes)
        self._first_weights, self._first_cache = weights_digest(self.parts), encoding.image_cache

    def kept_patches(self, share: float) -> int:
        """How many a step sees, of those that can be dropped."""
        patches = self.split.droppable_tokens
        return min(patches, max(_FEWEST_PATCHES, math.ceil(share * patches)))

    def seen_share(self, share: float) -> float:
        return self.kept_patches(share) / self.split.droppable_tokens if self.split.droppable_tokens else 1.0

    def inputs(self, paths: Sequence[str], digests: Sequence[str]) -> FrontInputs:
        return self.front.inputs(paths, digests, self.most_cached if self.split.cut else 0, "Encoding images")

    def tokens(self, inputs: FrontInputs) -> Rows:
        if weights_digest(self.parts) == self._first_weights:
            return self.front.cached_tail(self.split.tokens, inputs, self._first_cache)
        return self.front.tail_pass(self.split.tokens, inputs).rows(range(len(inputs)), "Measuring")


class TextTail:
    def __init__(self, encoding: Encoding, blocks: int) -> None:
        self._encoding, model = encoding, encoding.model
        self._encoder, self.blocks = model.y_encoder, layers_of(model.y_encoder)[-blocks:]
        ids, mask = (torch.tensor(rows, device=model.device) for rows in encoding.processor.pad([[0, 1, 2]]).values())
        with torch.enable_grad():
            self._encoder.requires_grad_(True)
            whole, activations = model.text_vectors(ids, mask), self._front(ids, mask)
            with self.given(activations.detach()):
                again = text_vectors(self._encoder, model.config, ids, mask)
            trained = parameters_behind(again) - parameters_behind(activations)
        if not torch.allclose(again, whole, atol=1e-4 * float(whole.detach().norm())):
            raise InputError("This Y-encoder cannot be split before its last blocks. Set tuning.text_blocks to 0.")
        for parameter in self._encoder.parameters():
            parameter.requires_grad_(parameter in trained)
        self.parts = trained_parts(self._encoder)
        self._identity = {**encoding.y_identity, "blocks left": len(self.blocks)}

    def given(self, activations: Tensor) -> Any:
        """Within it, the encoder starts from these."""
        return _given(self.blocks, self._encoder, activations)

    def activations(self, ids: Sequence[list[int]]) -> CachedRows:
        """Padded to the longest text, rounded up so that like data shares a cache."""
        processor, (ordered, places) = self._encoding.processor, longest_first(ids)
        length = processor.max_text_tokens if processor.fixed_length else -(-len(ordered[0]) // 16) * 16

        def front(ids: Tensor, mask: Tensor) -> Tensor:
            return functional.pad(self._front(ids, mask), (0, 0, 0, length - ids.shape[1]))

        cache = FeatureCache("text activations", self._identity, (length, self._encoder.config.hidden_size))
        encode = EmbeddingPass(front, self._encoding.text_batches, self._encoding.machine)
        return encode.cached_rows(ordered, list(map(text_key, ordered)), cache, "Encoding texts").subset(places)

    def outputs(self, ids: Sequence[list[int]], activations: CachedRows, *, questions: bool) -> Tensor:
        """As `Encoding.texts` gives them."""
        encoding, (ordered, places) = self._encoding, longest_first(ids)
        rows, function = places.argsort(), encoding.question_rows if questions else encoding.model.text_vectors

        def batched(positions: Sequence[int]) -> Iterator[tuple[Tensor, ...]]:
            done = 0
            for tokens, mask in encoding.text_batches([ordered[at] for at in positions]):
                yield (
                    tokens,
                    mask,
                    activations[rows[positions[done : (done := done + len(tokens))]]][:, : mask.shape[1]],
                )

        def tail(tokens: Tensor, mask: Tensor, given: Tensor) -> Tensor:
            with self.given(given):
                return function(tokens, mask)

        return EmbeddingPass(tail, batched, encoding.machine).rows(list(range(len(ids))))[places]

    def _front(self, ids: Tensor, mask: Tensor) -> Tensor:
        if not self.blocks:
            raise InputError("This Y-encoder has no blocks to tune. Set tuning.text_blocks to 0.")
        found = []

        def stop(block: nn.Module, inputs: tuple[Any, ...]) -> None:
            found.append(inputs[0])
            raise StopIteration

        with self.blocks[0].register_forward_pre_hook(stop), suppress(StopIteration):
            self._encoding.model.text_vectors(ids, mask)
        return found[0]


@contextmanager
def _given(tail: list[nn.Module], encoder: nn.Module, activations: Tensor) -> Iterator[None]:
    """The tail's first block gets these. Where the earlier blocks stand in its list, they are left out."""
    lists = (each for each in encoder.modules() if isinstance(each, nn.ModuleList) and list(each)[-len(tail) :] == tail)
    layers = next(lists, nn.ModuleList())
    every = layers._modules
    try:
        layers._modules = {str(at): block for at, block in enumerate(tail)}
        with tail[0].register_forward_pre_hook(lambda _, inputs: (activations, *inputs[1:]), prepend=True):
            yield
    finally:
        layers._modules = every
