"""A text model as ONNX: an encoder that gives each layer's keys and values, and a decoder for one token at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from burnish.errors import InputError
from burnish.files import write_json
from burnish.recipes.seq2seq.converted import open_source, save_beside
from burnish.release.onnx_file import ONNX_CARD, snippet_using, write_onnx
from burnish.release.onnx_int8 import OnnxQuantiser
from burnish.release.package import Card, Outputs, Package, Probes
from burnish.release.shipped_code import ship_runtime

_SAMPLE = "How many of the 12 red boats (and which) left the old harbour on Monday, before the storm came?"
_SAMPLE_STEPS = 5
_CHECKED = ("input_ids", "logits", "generation_settings", "generated_text")


def _flat(cache: Any) -> list[Tensor]:
    return [side for layer in cache.layers for side in (layer.keys, layer.values)]


def _cache(tensors: tuple[Tensor, ...]) -> Any:
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2])):
        cache.update(keys[:, :, :0], values[:, :, :0], layer)
        cache.layers[layer].keys, cache.layers[layer].values = keys, values  # `update` would copy them
    return cache


class _Encoder(nn.Module):
    """It takes a step of the decoder too, of which the exporter keeps only what the outputs need."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> list[Tensor]:
        outputs = self.model(input_ids=input_ids, decoder_input_ids=input_ids[:, :1], use_cache=True)
        return _flat(outputs.past_key_values.cross_attention_cache)


class _Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, mask: Tensor, *cached: Tensor) -> list[Tensor]:
        memory, past = cached[: len(cached) // 2], cached[len(cached) // 2 :]
        cache = EncoderDecoderCache(_cache(past), _cache(memory))
        cache.is_updated = dict.fromkeys(range(len(memory) // 2), True)
        unread = memory[0].new_zeros(*mask.shape, self.model.config.hidden_size)
        logits = self.model(
            decoder_input_ids=token,
            attention_mask=mask,
            encoder_outputs=(unread,),
            past_key_values=cache,
            use_cache=True,
        ).logits
        return [logits[:, 0], *_flat(cache.self_attention_cache)]


def package(folder: Path, base_models: list[str]) -> Package:
    generator, made = open_source(folder, base_models)
    model, codec = generator.model, generator.codec
    if not hasattr(codec.tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizers library cannot run the tokenizer of {folder}. Choose --format ctranslate2.")
    for part in (model, model.get_encoder(), model.get_decoder()):
        part.config._attn_implementation = "eager"  # the fused kernel's strides defeat the exporter
    ids = torch.tensor([codec.cut_input(next(codec.inputs([_SAMPLE])))] * 2)
    with torch.no_grad():
        cache = model(input_ids=ids, decoder_input_ids=ids[:, :_SAMPLE_STEPS], use_cache=True).past_key_values
    memory = {f"memory_{at}": side.contiguous() for at, side in enumerate(_flat(cache.cross_attention_cache))}
    past = {f"past_{at}": side.contiguous() for at, side in enumerate(_flat(cache.self_attention_cache))}
    step = {"token": ids[:, -3:].diagonal(dim1=0, dim2=1)[:, None].clone(), "attention_mask": torch.ones_like(ids)}
    samples = {"encoder.onnx": {"input_ids": ids}, "decoder.onnx": step | memory | past}

    def write(out: Path) -> None:
        free = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")}
        free |= {name: {0: "batch", 2: "tokens" if name in memory else "written"} for name in memory | past}
        write_onnx(out / "encoder.onnx", _Encoder(model), samples["encoder.onnx"], list(memory), free)
        outputs = ["logits", *(name.replace("past", "present") for name in past)]
        write_onnx(out / "decoder.onnx", _Decoder(model), samples["decoder.onnx"], outputs, free)
        write_json(out / "config.json", save_beside(generator, out))
        ship_runtime("text_to_text", out)

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        outputs = made.reference(probes, dtype)
        return {name: outputs[name] for name in _CHECKED if name in outputs}

    assert isinstance(made.card, Card)
    use = 'print(model.generate(["An input like those it was trained on"])[0])'
    card = replace(
        made.card,
        summary="A text-to-text model as ONNX. The code beside the two graphs decodes as transformers does.",
        snippet=snippet_using("text_to_text", "TextGenerator", use),
        **ONNX_CARD,
    )
    card.needs = ("onnxruntime", "numpy", "tokenizers")
    quantiser = OnnxQuantiser(samples, ("logits",))
    return replace(made, runner="seq2seq_onnx", write=write, reference=reference, card=card, quantiser=quantiser)
