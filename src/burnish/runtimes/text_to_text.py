"""An encoder-decoder as ONNX, which decodes a token at a time. This file ships in releases."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from burnish.runtimes.beam_search import beam_search
from burnish.runtimes.graph import Graph

_ROWS_AT_ONCE = 32


class TextGenerator:
    def __init__(self, folder: str | Path, threads: int | None = None) -> None:
        self.config, self.generation = (
            json.loads(Path(folder, f"{name}.json").read_bytes()) for name in ("config", "generation_config")
        )
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if self.config["max_input_tokens"]:
            self.tokenizer.enable_truncation(self.config["max_input_tokens"])
        self.encoder, self.decoder = (Graph(Path(folder, f"{name}.onnx"), threads) for name in ("encoder", "decoder"))

    def generate(self, texts: Sequence[str], beams: int | None = None) -> list[str]:
        """The task prefix of training, if any, is added here."""
        return self.tokenizer.decode_batch([own[0] for own in self.search(self.token_ids(texts), beams)])

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch([self.config["prefix"] + t for t in texts])]

    def search(self, inputs: Sequence[Sequence[int]], beams: int | None = None) -> list[list[list[int]]]:
        """Each input's answers as ids, best first."""
        settings, beams = self.generation, beams or self.generation.get("num_beams") or 1
        opening = [settings[key] for key in ("decoder_start_token_id", "forced_bos_token_id") if key in settings]
        order, size = sorted(range(len(inputs)), key=lambda row: -len(inputs[row])), max(1, _ROWS_AT_ONCE // beams)
        found: dict[int, list[list[int]]] = {}
        for rows in (order[first : first + size] for first in range(0, len(order), size)):
            step = Decoding(self, [inputs[row] for row in rows]).likeliest
            answers = beam_search(step, len(rows), beams, opening, settings["eos_token_id"], settings["max_new_tokens"])
            found.update(zip(rows, answers))
        return [found[row] for row in range(len(inputs))]


class Decoding:
    """A batch's keys and values: those of its inputs, and those of what it has written."""

    def __init__(self, model: TextGenerator, inputs: Sequence[Sequence[int]]) -> None:
        self._decoder, longest = model.decoder, max(map(len, inputs))
        encoded = model.encoder.each([{"input_ids": np.array([ids], np.int64)} for ids in inputs])
        self._of_inputs = {"attention_mask": np.array([np.arange(longest) < len(ids) for ids in inputs], np.int64)}
        self._past = {}
        for name, first in encoded[0].items():
            memory = self._of_inputs[name] = np.zeros((len(inputs), first.shape[1], longest, first.shape[3]), "f")
            for row, own in zip(memory, encoded):
                row[:, : own[name].shape[2]] = own[name][0]
            self._past[name.replace("memory", "past")] = memory[:, :, :0]
        self._owners = list(range(len(inputs)))

    def logits(self, rows: list[int], tokens: list[int]) -> np.ndarray:
        """For the token after each of `tokens`, which continue these rows of the call before."""
        if rows != list(range(len(self._owners))):
            self._past = {name: values[rows] for name, values in self._past.items()}
        if (owners := [self._owners[row] for row in rows]) != self._owners:
            self._of_inputs, self._owners = {name: values[rows] for name, values in self._of_inputs.items()}, owners
        outputs = self._decoder(token=np.array(tokens, np.int64)[:, None], **self._of_inputs, **self._past)
        self._past = {name: outputs[name.replace("past", "present")] for name in self._past}
        return outputs["logits"]

    def likeliest(self, rows: list[int], tokens: list[int], count: int) -> tuple[Any, Any]:
        logits = self.logits(rows, tokens)
        if count == 1:  # a lone choice needs no probability
            return np.zeros((len(rows), 1)), logits.argmax(axis=1)[:, None]
        logits -= logits.max(axis=1, keepdims=True)
        best = np.argpartition(-logits, min(count, logits.shape[1]) - 1, axis=1)[:, :count]
        return np.take_along_axis(logits, best, axis=1) - np.log(np.exp(logits).sum(axis=1, keepdims=True)), best
