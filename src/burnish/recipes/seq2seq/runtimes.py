"""Generating through ONNX Runtime and CTranslate2."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from burnish.console import progress
from burnish.errors import InputError, import_extra
from burnish.files import read_json
from burnish.hardware import Machine
from burnish.inference.onnx_backbone import opened
from burnish.models.t5.tokenizer import load_tokenizer
from burnish.recipes.seq2seq.generator import TextGenerator
from burnish.runtimes import text_to_text

_ROWS_AT_ONCE = 32


class _RuntimeGenerator(TextGenerator):
    """Its `model` holds only the settings."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        config = SimpleNamespace(**read_json(folder / "config.json"), sub_configs={})
        settings = SimpleNamespace(**{"num_beams": 1} | read_json(folder / "generation_config.json"))
        model = SimpleNamespace(config=config, generation_config=settings)
        super().__init__(model, load_tokenizer(folder, folder), machine)

    def generate_ids(self, inputs: Sequence[Sequence[int]], beams: int | None = None) -> list[list[int]]:
        return [own[0] for own in self.candidates(inputs, beams or self.model.generation_config.num_beams)]

    def candidates(self, inputs: Sequence[Sequence[int]], beams: int) -> list[list[list[int]]]:
        order, found = sorted(range(len(inputs)), key=lambda row: -len(inputs[row])), {}
        with progress("Generating", len(inputs)) as advance:
            for row, answers in zip(order, self._search([inputs[row] for row in order], beams)):
                found[row] = answers
                advance(1)
        return [found[row] for row in range(len(inputs))]

    @abstractmethod
    def _search(self, inputs: Sequence[Sequence[int]], beams: int) -> Iterator[list[list[int]]]:
        """For each of these, which come by falling length, its answers, best first."""


class OnnxGenerator(_RuntimeGenerator):
    def __init__(self, folder: Path, machine: Machine) -> None:
        super().__init__(folder, machine)
        self._runtime = text_to_text.TextGenerator(folder, torch.get_num_threads())
        self._runtime.generation = vars(self.model.generation_config)  # `eval` may change them
        for graph in (self._runtime.encoder, self._runtime.decoder):
            opened(graph)

    def _search(self, inputs: Sequence[Sequence[int]], beams: int) -> Iterator[list[list[int]]]:
        for first in range(0, len(inputs), _ROWS_AT_ONCE):
            yield from self._runtime.search(inputs[first : first + _ROWS_AT_ONCE], beams)


class CTranslate2Generator(_RuntimeGenerator):
    def __init__(self, folder: Path, machine: Machine) -> None:
        super().__init__(folder, machine)
        self._folder, self._translators = folder, dict[int, Any]()

    def translator(self, workers: int) -> Any:
        """Batches side by side are faster than one batch on all the threads. The workers share the weights."""
        library, threads = import_extra("ctranslate2", "ctranslate2", "This model"), torch.get_num_threads() // workers
        if workers not in self._translators:
            try:
                self._translators[workers] = library.Translator(
                    str(self._folder), inter_threads=workers, intra_threads=threads, max_queued_batches=-1
                )
            except (RuntimeError, ValueError) as error:
                raise InputError(f"Cannot load {self._folder}: {error}. Check it with `burnish verify`.") from error
        return self._translators[workers]

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return self.codec.tokenizer.convert_ids_to_tokens(list(ids))

    def _search(self, inputs: Sequence[Sequence[int]], beams: int) -> Iterator[list[list[int]]]:
        settings, threads = self.model.generation_config, torch.get_num_threads()
        workers, first = threads if len(inputs) >= threads else 1, getattr(settings, "forced_bos_token_id", None)
        results = self.translator(workers).translate_batch(
            [self.tokens(ids) for ids in inputs],
            None if first is None else [self.tokens([first])] * len(inputs),
            max_batch_size=max(1, min(_ROWS_AT_ONCE // beams, len(inputs) // workers)),
            asynchronous=True,
            beam_size=beams,
            num_hypotheses=beams,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=settings.max_new_tokens,
            return_end_token=True,
        )
        for result in results:
            yield list(map(self.codec.tokenizer.convert_tokens_to_ids, result.result().hypotheses))
