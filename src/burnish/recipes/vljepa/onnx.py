"""A VL-JEPA as ONNX: two towers, and a graph each for answering and for writing, where it can."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from burnish.data.preprocessing import PillowPreprocessing
from burnish.errors import InputError
from burnish.files import write_json
from burnish.hardware import choose_machine
from burnish.models.vljepa.hubs import IMAGE, TEXT
from burnish.recipes.vljepa import export, inference
from burnish.recipes.vljepa.build import save_processor
from burnish.recipes.vljepa.encoding import Encoding
from burnish.release.onnx_file import ONNX_CARD, snippet_using, write_onnx
from burnish.release.onnx_int8 import OnnxQuantiser
from burnish.release.package import Card, Outputs, Package, Probes, drawn_pixels
from burnish.release.shipped_code import ship_runtime

_MATCHING = """
texts = ["a dog on the grass", "a red circle"]
image_embeds, text_embeds = model.embed_images(["photo.jpg"]), model.embed_texts(texts)  # unit vectors
print(dict(zip(texts, model.probabilities(image_embeds, texts)[0].tolist())))
"""
_ANSWERING = """
answers = model.config["answers"]  # the training answers; any texts will do
answer_embeds = model.embed_answers(["photo.jpg"], ["What is this?"])
print(answers[model.probabilities(answer_embeds, answers).argmax()])
"""
_TOKENS = {0: "batch", 1: "tokens"}
_OF_TRANSFORMERS = ("answer vectors", "logits_per_image", "decoder logits", "probabilities by the pipeline")


class _Part(nn.Module):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, first: Tensor, second: Any = None) -> Any:
        model, tokens = self.model, None
        if self.name == "decoder":
            return model.text_decoder.logits(model.text_decoder(first, second)[:, -1]).log_softmax(dim=1)
        if self.name == "answer":
            return normalize(model.predictor(first, second), dim=1)
        if self.name == "image_tower":
            features = model.predictor(tokens := model.visual_tokens(first))
        elif model.config.answers:
            features = model.target_head((tokens := model.question_tokens(first, second))[:, 0], first)
        else:
            features = model.target_head(model.text_vectors(first, second), first)
        features = model.corrected(features, IMAGE if self.name == "image_tower" else TEXT)
        return normalize(features, dim=1), features, *([tokens] if model.config.answers else [])


def package(folder: Path, base_models: list[str]) -> Package:
    encoding = inference.load(folder, choose_machine("cpu", "fp32")).encoding
    model, processor = encoding.model.eval(), encoding.processor
    if not hasattr(processor.tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizers library cannot run the tokenizer of {folder}. Choose --format transformers.")
    encoding.preprocessing = PillowPreprocessing.of(encoding.preprocessing)
    made, samples, config = export.package(encoding, base_models), _samples(encoding), model.config

    def write(out: Path) -> None:
        towers = ["embeds", "features", *["tokens"] * bool(config.answers)]
        outputs = {"answer": ["embeds"], "decoder": ["log_probabilities"]}
        free = dict.fromkeys(["words", "question_tokens"], _TOKENS)
        free |= {} if processor.fixed_length else dict.fromkeys(["input_ids", "attention_mask"], _TOKENS)
        for file, inputs in samples.items():
            name = Path(file).stem
            write_onnx(out / file, _Part(model, name), inputs, outputs.get(name, towers), free)
        save_processor(processor, out)
        abilities = ("finds_captions", "answers", "text_decoder", "writes_captions", "max_question_tokens")
        stored = {name: getattr(config, name) for name in (*abilities, "embedding_width", "image_width", "text_width")}
        stored |= {"logit_scale": float(model.logit_scale.detach()), "text_pad_id": processor.tokenizer.pad_token_id}
        stored |= {"decoder_token_ids": model.text_decoder.token_ids.tolist()} if model.text_decoder else {}
        write_json(out / "config.json", {"model_type": "vljepa", **stored})
        ship_runtime("image_text", out)

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        outputs = made.reference(probes, dtype)
        if isinstance(answers := outputs.get("answer vectors"), Tensor):
            outputs["answer_embeds"] = normalize(answers)
        return {name: value for name, value in outputs.items() if name not in _OF_TRANSFORMERS}

    assert isinstance(made.card, Card)
    use = _MATCHING * config.finds_captions + _ANSWERING * bool(config.answers)
    use += f"print(model.write({'image' if config.writes_captions else 'answer'}_embeds))" * bool(config.text_decoder)
    card = replace(
        made.card,
        summary="A VL-JEPA model as ONNX. Each of its two towers gives `embeds`, unit vectors in one space of images "
        "and texts, and `features`, the same before they are scaled to unit length.",
        snippet=snippet_using("image_text", "ImageTextModel", use),
        limits=[limit for limit in made.card.limits if "pipeline" not in limit],
        **ONNX_CARD,
    )
    card.needs += ("tokenizers",)
    quantiser = OnnxQuantiser(samples, ("image_embeds", "text_embeds", "answer_embeds"))
    return replace(made, runner="vljepa_onnx", write=write, reference=reference, card=card, quantiser=quantiser)


@torch.no_grad()
def _samples(encoding: Encoding) -> dict[str, dict[str, Tensor]]:
    model, pixels = encoding.model, drawn_pixels(encoding.preprocessing)
    texts = dict(encoding.processor(text=export.PROBE_QUESTIONS, return_tensors="pt"))
    samples = {"image_tower.onnx": {"pixel_values": pixels}, "text_tower.onnx": texts}
    seen = model.visual_tokens(pixels)
    if model.config.answers:
        samples["answer.onnx"] = {"image_tokens": seen, "question_tokens": model.question_tokens(*texts.values())}
    if model.text_decoder:
        samples["decoder.onnx"] = {"embeds": normalize(model.predictor(seen)), "words": torch.tensor([[0, 1]] * 3)}
    return samples
