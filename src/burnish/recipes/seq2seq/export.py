"""The release: a stock model and its tokenizer, and what they must compute."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from burnish.files import read_json, write_json
from burnish.models.t5.generation import generate_ids
from burnish.models.t5.loading import is_t5_family, save_text_model, save_without_weights, with_weights
from burnish.recipes.seq2seq.data import TextCodec, pack
from burnish.recipes.seq2seq.task import target_logits
from burnish.release.package import Card, KeptCheckpoint, Outputs, Package, Probes

_GENERATION_SETTINGS = ["decoder_start_token_id", "eos_token_id", "pad_token_id", "max_new_tokens", "num_beams"]
_LONG_PROBE_TOKENS = 512  # attention's memory grows with the square of this, and the reference is in fp64

_SNIPPET = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForSeq2SeqLM.from_pretrained(path)

text = "An input like those it was trained on"
inputs = tokenizer({prefix}text, truncation=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))
"""


def package(model: Any, codec: TextCodec, base_model: str | None, added: list[str], loses_text: bool) -> Package:
    limit, languages = codec.tokenizer.model_max_length, getattr(model.config, "languages", None)
    limits = [
        f"Inputs are cut to {limit} tokens, and answers stop after {model.generation_config.max_new_tokens}.",
        *(["Every input must start with the task prefix, as in the example above."] if codec.prefix else []),
        *([f"It translates from {languages[0]} to {languages[1]}, with no argument."] if languages else []),
        *(["Use fp32 or bf16: T5's activations overflow fp16."] if is_t5_family(model) else []),
        *(["Some training texts were cut or changed by the tokenizer."] if loses_text else []),
    ]
    card = Card(
        summary="A text-to-text model, fine-tuned on pairs of texts."
        + (f" Its tokenizer has {len(added):,} more characters than the starting model's." if added else ""),
        snippet=_SNIPPET.format(prefix="model.config.prefix + " if codec.prefix else ""),
        pipeline_tag="text-generation",
        base_models=[base_model] if base_model else [],
        tags=["text2text-generation"],
        limits=limits,
        needs=("transformers", "torch", *["sentencepiece"] * hasattr(codec.tokenizer, "sp_model")),
        in_pipeline=False,  # transformers 5 has none for text to text
    )
    characters = "".join(added[:: 1 + len(added) // 4])
    return Package(
        runner="seq2seq",
        write=partial(save_text_model, model, codec.tokenizer),
        reference=partial(_reference, model, codec),
        card=card,
        texts=[
            "How many red boats left the harbour?",
            f'río {{"a": 1}} x < 3 {characters}',
            _long_probe(codec),
        ],
        uses_images=False,
        options={"targets": ["x != 1 .", f"a {characters}", "No"], "generation_settings": _GENERATION_SETTINGS},
    )


def keep(model: Any, codec: TextCodec, added: list[str], loses_text: bool, folder: Path) -> None:
    save_without_weights(model, codec.tokenizer, folder)
    write_json(folder / "text.json", {"added": added, "loses_text": loses_text})


def checkpoint_package(kept: KeptCheckpoint) -> Package:
    model, tokenizer = with_weights(
        kept.folder, {key.removeprefix("model."): value for key, value in kept.weights.items()}
    )
    codec = TextCodec(tokenizer, model.config.prefix or "", model.generation_config.eos_token_id)
    return package(model, codec, kept.settings.model, **read_json(kept.folder / "text.json"))


def _long_probe(codec: TextCodec) -> str:
    """Long enough to be cut, unless the limit is very high. The limit itself is compared in any case."""
    phrase = "one two, "
    once, twice = map(len, codec.inputs([phrase, 2 * phrase]))
    return phrase * (2 + min(codec.tokenizer.model_max_length, _LONG_PROBE_TOKENS) // max(1, twice - once))


class _CastOnUse(TorchFunctionMode):
    """Each weight is cast only while it is used, so that an fp64 pass needs no second model."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._cast(args), **{name: self._cast(value) for name, value in (kwargs or {}).items()})

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        return value.to(self._dtype) if isinstance(value, torch.nn.Parameter) and value.is_floating_point() else value


def _reference(model: Any, codec: TextCodec, probes: Probes, dtype: torch.dtype) -> Outputs:
    if model.device.type != "cpu":
        model = copy.deepcopy(model).to("cpu")
    model.eval()
    inputs = [codec.cut_input(ids) for ids in codec.inputs(probes.texts)]
    targets = codec.tokenizer(text_target=probes.options["targets"])["input_ids"]
    batch = pack(inputs, targets, model.generation_config.decoder_start_token_id)
    with nullcontext() if dtype == model.dtype else _CastOnUse(dtype):
        logits = target_logits(model, batch)
    outputs: Outputs = {
        "input_ids": batch["input_ids"],
        "truncation": [f"{codec.tokenizer.model_max_length} tokens, cut on the right"],
        "target_ids": batch["labels"],
        "decoded_targets": [codec.text(ids) for ids in targets],
        "logits": logits,
        "generation_settings": [f"{name}={getattr(model.generation_config, name)}" for name in _GENERATION_SETTINGS],
    }
    if dtype == torch.float32:  # texts have no tolerance for a second precision to set
        outputs["generated_text"] = [codec.text(ids) for ids in generate_ids(model, inputs)]
    return outputs
