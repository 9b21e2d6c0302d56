"""The starting model's answers are cached. They are a run's slowest evaluation, since they seldom end."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.data.cache import FeatureCache, weights_digest
from burnish.hardware import Machine
from burnish.models.t5.generation import generate_ids
from burnish.recipes.seq2seq.inference import TextGenerator

_BASE = 2048  # the cache holds fp16, which counts exactly up to here, so an id is stored as two digits
_ANSWERED_TOGETHER = 256


class CachingGenerator(TextGenerator):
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
