"""A text-to-text model, ready to generate."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from burnish import distributed
from burnish.config.shared import DataSettings
from burnish.console import progress, warn
from burnish.data.cache import FeatureCache, weights_digest
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.models.t5.generation import generate_ids
from burnish.readers import read_texts
from burnish.readers.memory import is_in_memory, on_disk
from burnish.recipes.seq2seq.data import TextCodec

_BASE = 2048  # the cache holds fp16, which counts exactly up to here, so an id is stored as two digits
_ANSWERED_TOGETHER = 256


class TextGenerator:
    recipe = "seq2seq"

    def __init__(self, model: Any, tokenizer: Any, machine: Machine, columns: DataSettings | None = None) -> None:
        self.model, self._machine, self.columns = model, machine, columns
        self.codec = TextCodec(
            tokenizer, getattr(model.config, "prefix", None) or "", model.generation_config.eos_token_id
        )

    @overload
    def generate(self, texts: str, beams: int | None = None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, texts: Iterable[str], beams: int | None = None) -> list[str]: ...
    def generate(self, texts: str | Iterable[str], beams: int | None = None) -> str | list[str]:
        """The answer to a text, or to each of several. The task prefix of training, if any, is added here."""
        if beams is not None and beams < 1:
            raise InputError(f"beams is {beams}. It must be 1 or more.")
        if is_in_memory(texts):
            texts = read_texts(on_disk(texts), self.columns)
        whole = list(self.codec.inputs([texts] if isinstance(texts, str) else list(texts)))
        inputs = [self.codec.cut_input(ids) for ids in whole]
        if cut := sum(len(ids) < len(uncut) for ids, uncut in zip(inputs, whole)):
            warn(
                f"{cut} of {len(inputs)} inputs were cut to the model's {self.codec.tokenizer.model_max_length} tokens."
            )
        outputs = self.generate_ids(inputs, beams)
        if unfinished := sum(ids[-1] != self.codec.end_id for ids in outputs):
            warn(f"{unfinished} of {len(inputs)} answers were stopped at max_new_tokens, in generation_config.json.")
        answers = [self.codec.text(ids) for ids in outputs]
        return answers[0] if isinstance(texts, str) else answers

    def generate_ids(self, inputs: Sequence[Sequence[int]], beams: int | None = None) -> list[list[int]]:
        def answers(share: Sequence[Sequence[int]]) -> list[list[int]]:
            with self._machine.products(), progress("Generating", len(share)) as advance:
                return generate_ids(self.model, share, beams, advance)

        return list(distributed.divided(inputs, answers))


class CachingGenerator(TextGenerator):
    """The starting model's answers are cached. They are a run's slowest evaluation, since they seldom end."""

    def __init__(self, model: Any, tokenizer: Any, machine: Machine, name: str | None) -> None:
        """Random weights have no `name`, and their answers are not kept."""
        super().__init__(model, tokenizer, machine)
        self._name, self._first_weights = name, weights_digest(model) if name else None

    def generate_ids(self, inputs: Sequence[Sequence[int]], beams: int | None = None) -> list[list[int]]:
        if self._first_weights is None or self._first_weights != weights_digest(self.model):
            self._first_weights = None
            return super().generate_ids(inputs, beams)
        config = self.model.generation_config

        def compute(positions: list[int]) -> Iterator[Tensor]:
            for first in range(0, len(positions), _ANSWERED_TOGETHER):
                some = [by_length[position] for position in positions[first : first + _ANSWERED_TOGETHER]]
                with self._machine.products():
                    answers = generate_ids(self.model, some, beams)
                ids = torch.tensor([answer + [-1] * (config.max_new_tokens - len(answer)) for answer in answers])
                yield torch.stack([ids // _BASE, ids % _BASE], dim=2)

        identity = {
            "weights": self._first_weights,
            "model": self.model.config.to_diff_dict(),
            "generation": {**config.to_diff_dict(), "num_beams": beams or config.num_beams},
            "device": self._machine.device.type,
        }
        cache = FeatureCache(f"{self._name}: answers", identity, (config.max_new_tokens, 2))
        by_length = sorted(inputs, key=len, reverse=True)
        digits = cache.rows([str(ids) for ids in by_length], compute, "Generating")[:].long()
        known = {str(ids): row[row >= 0].tolist() for ids, row in zip(by_length, digits @ torch.tensor([_BASE, 1]))}
        return [known[str(ids)] for ids in inputs]
