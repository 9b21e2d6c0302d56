"""A text model for CTranslate2, written by that library's converter."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError, import_extra
from burnish.files import read_json, write_json
from burnish.hardware import choose_machine
from burnish.models.t5.generation import generate_ids
from burnish.recipes.seq2seq.converted import open_source, save_beside
from burnish.recipes.seq2seq.generator import TextGenerator
from burnish.recipes.seq2seq.runtimes import CTranslate2Generator
from burnish.release.package import Card, KeptInFloat, Outputs, Package, Probes

_TIMED_TOKENS = 32
_SCORES = "log-probabilities of the targets"
_SNIPPET = """\
import ctranslate2
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
translator = ctranslate2.Translator(path)

text = "An input like those it was trained on"
tokens = tokenizer.convert_ids_to_tokens(tokenizer({prefix}text, truncation=True).input_ids)
# The runtime's own defaults for beams and lengths are not this model's.
options = dict(beam_size={beams}, max_input_length=0, min_decoding_length=0, max_decoding_length={limit})
[result] = translator.translate_batch([tokens], {opening}**options)
print(tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0]), skip_special_tokens=True))
"""


@dataclass
class _Converter:
    source: Path
    generator: TextGenerator
    outputs: tuple[str, ...] = (_SCORES,)

    def write(self, folder: Path, quantization: str = "float32") -> None:
        library = import_extra("ctranslate2.converters", "ctranslate2", "The CTranslate2 format")
        converter = library.TransformersConverter(str(self.source))
        config = self.generator.model.config
        if not hasattr(config, "normalize_before"):  # the converter reads it, and only older files have it
            config.normalize_before = config.model_type in ("mbart", "m2m_100", "pegasus")
        # As burnish loaded them: strictly, and with the special ids filled in.
        converter.load_model = lambda *_, **__: self.generator.model
        converter.load_tokenizer = lambda *_, **__: self.generator.codec.tokenizer
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            try:
                converter.convert(scratch, quantization=quantization, force=True)
            except (ValueError, KeyError, NotImplementedError) as error:
                reason = str(error).partition(" (supported")[0]
                raise InputError(f"CTranslate2 cannot hold {self.source}: {reason}. Try --format onnx.") from error
            for path in list(Path(scratch).iterdir()):
                shutil.move(path, folder / path.name)
        stored = read_json(folder / "config.json") | save_beside(self.generator, folder)
        if stored.get("decoder_start_token") is None:  # mBART's is the target's language
            stored["decoder_start_token"] = self.generator.codec.tokenizer.convert_ids_to_tokens(
                config.decoder_start_token_id
            )
        stored["bos_token"] = stored.get("bos_token") or stored["eos_token"]  # unused, and the runtime takes no null
        write_json(folder / "config.json", stored)

    def attempts(self, folder: Path) -> Iterator[KeptInFloat]:
        """One only: the runtime can keep no layer in float. It gives each token a scale of its own."""
        self.write(folder, "int8")
        yield KeptInFloat()

    def seconds(self, folder: Path) -> float:
        """An input of 32 tokens, answered with as many."""
        loaded, times = CTranslate2Generator(folder, choose_machine("cpu", "fp32")), []
        tokens = loaded.tokens(next(loaded.codec.inputs(["one two, " * _TIMED_TOKENS])))[-_TIMED_TOKENS:]
        lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), _TIMED_TOKENS)
        for _ in range(3):
            started = time.perf_counter()
            loaded.translator(1).translate_batch([tokens], beam_size=1, **lengths)
            times.append(time.perf_counter() - started)
        return min(times)


def package(folder: Path, base_models: list[str]) -> Package:
    generator, made = open_source(folder, base_models)
    converter, codec, settings = _Converter(folder, generator), generator.codec, generator.model.generation_config

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        found: dict[str, Any] = made.reference(probes, dtype)
        scores: Tensor = found["logits"].log_softmax(dim=1).gather(1, found["target_ids"][:, None])[:, 0]
        outputs = {name: found[name] for name in ("input_ids", "target_ids", "generation_settings")} | {_SCORES: scores}
        if dtype == torch.float32:
            inputs = [codec.cut_input(ids) for ids in codec.inputs(probes.texts)]
            outputs["greedy text"] = [codec.text(ids) for ids in generate_ids(generator.model, inputs, 1)]
        return outputs

    first = settings.forced_bos_token_id
    snippet = _SNIPPET.format(
        prefix=f"{codec.prefix!a} + ".replace("`", r"\x60") if codec.prefix else "",
        beams=settings.num_beams,
        limit=settings.max_new_tokens,
        opening="" if first is None else f"[tokenizer.convert_ids_to_tokens([{first}])], ",
    )
    assert isinstance(made.card, Card)
    beams = ["Its beam search ends by another rule than that of transformers, so a few answers differ."]
    card = replace(
        made.card,
        summary="A text-to-text model for CTranslate2.",
        snippet=snippet,
        limits=made.card.limits + beams * (settings.num_beams > 1),
        library="ctranslate2",
        needs=("ctranslate2", "transformers", *made.card.needs[2:]),
    )
    return replace(
        made, runner="seq2seq_ctranslate2", write=converter.write, reference=reference, card=card, quantiser=converter
    )
