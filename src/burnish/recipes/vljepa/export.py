"""A VL-JEPA's release: its files, its reference outputs and its card, for transformers or as two ONNX towers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from burnish.files import read_json, write_json
from burnish.models.vljepa import modeling_vljepa, processing_vljepa, processing_vljepa_intensity
from burnish.readers.intensity import FULL
from burnish.recipes.vljepa.build import load_release, save_release
from burnish.recipes.vljepa.encoding import Encoding
from burnish.release.intensity import with_intensity
from burnish.release.manifest import PROBE_FOLDER, read_manifest
from burnish.release.onnx_file import write_onnx
from burnish.release.package import Card, Outputs, Package, Probes
from burnish.release.publish import copy_files, copy_package
from burnish.release.shipped_code import ship

_PROBE_TEXTS = [
    "A Red Circle.",
    "two dogs run along the beach, one with a ball",
    "Café 北京 #7",
    "a very long text, " * 150,
]

_PROBE_QUESTIONS = ["Is it red?", "How many shapes are there in the upper left part of this picture?", "where"]
_ANSWERS_PROBED = 16

_LOADING = """
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
model = AutoModel.from_pretrained(path, trust_remote_code=True)
"""

_MATCHING = """
texts = ["a dog on the grass", "a red circle"]
inputs = processor(images=[Image.open("photo.jpg")], text=texts, padding=True, return_tensors="pt")
with torch.no_grad():
    outputs = model(**inputs)  # image_embeds, text_embeds, logits_per_image
print(dict(zip(texts, outputs.logits_per_image.softmax(dim=1)[0].tolist())))
"""


_ANSWERING = """
answers = model.config.answers  # the training answers; any texts will do
inputs = processor(images=[Image.open("photo.jpg")], question="What is this?", text=answers, return_tensors="pt")
with torch.no_grad():
    print(answers[model(**inputs).logits_per_image.argmax()])
"""

_WRITING = """
inputs = processor(images=[Image.open("photo.jpg")], {question}return_tensors="pt")
print(processor.batch_decode(model.generate(**inputs))[0])
"""
_TOWER_OUTPUTS = (
    "pixel_values",
    "input_ids",
    "image_embeds",
    "text_embeds",
    "one image's features",
    "one text's features",
)
_TOWERS_SNIPPET = """
import onnxruntime
from PIL import Image
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
image_tower = onnxruntime.InferenceSession(f"{path}/image_tower.onnx")
text_tower = onnxruntime.InferenceSession(f"{path}/text_tower.onnx")

texts = ["a dog on the grass", "a red circle"]
[image_embeds] = image_tower.run(["embeds"], dict(processor(images=[Image.open("photo.jpg")], return_tensors="np")))
[text_embeds] = text_tower.run(["embeds"], dict(processor(text=texts, return_tensors="np")))
print(dict(zip(texts, (text_embeds @ image_embeds[0]).tolist())))  # cosines
"""


def package(encoding: Encoding, base_models: list[str]) -> Package:
    def write(folder: Path) -> None:
        save_release(encoding.model, encoding.processor, folder)
        ship([modeling_vljepa, processing_vljepa], folder)
        if encoding.preprocessing.intensity != FULL:
            _ship_intensity_processor(folder)

    config = encoding.model.config
    options: dict[str, Any] = {}
    if config.answers:
        options |= {"questions": _PROBE_QUESTIONS, "candidates": _ANSWERS_PROBED}
    if config.text_decoder:
        options["writes"] = True
    card = _card(encoding, base_models)
    plain = Package("vljepa", write, partial(_reference, encoding), card, _PROBE_TEXTS, options=options)
    return with_intensity(plain, encoding.preprocessing.intensity)


def _ship_intensity_processor(folder: Path) -> None:
    auto_map = {"AutoProcessor": "processing_vljepa_intensity.IntensityVLJepaProcessor"}
    write_json(folder / "processor_config.json", {**read_json(folder / "processor_config.json"), "auto_map": auto_map})
    ship([processing_vljepa_intensity], folder)


def _card(encoding: Encoding, base_models: list[str]) -> Card:
    config, (height, width) = encoding.model.config, encoding.preprocessing.size
    snippet, uses = _LOADING, []
    limits = [
        f"Whole images are resized to {width} x {height}.",
        f"Texts are cut at {encoding.processor.max_text_tokens} tokens.",
        "It was measured only on data like its training data.",
    ]
    if config.finds_captions:
        snippet += _MATCHING
        uses.append("searches and classifies with any labels, as CLIP does")
    if config.answers:
        snippet += _ANSWERING
        uses.append("answers questions about an image")
        limits.append("config.json lists the distinct training answers. Read them before you share this model.")
    if config.text_decoder:
        snippet += _WRITING.format(question="" if config.writes_captions else 'question="What is this?", ')
        uses.append("writes text")
        limits.append("The decoder knows only the words of its training texts, and can repeat those texts.")
    return Card(
        summary=f"A VL-JEPA model, which predicts a text's vector from an image. It {'; it '.join(uses)}. "
        "Its Python files are those that it was trained with.",
        snippet=snippet,
        pipeline_tag="visual-question-answering" if config.answers else "zero-shot-image-classification",
        base_models=base_models,
        tags=["vl-jepa"],
        limits=limits,
    )


def _reference(encoding: Encoding, probes: Probes, dtype: torch.dtype) -> Outputs:
    encoding.model.to("cpu", dtype).eval()
    try:
        return _as_in_training(encoding, probes, dtype)
    finally:
        encoding.model.float()  # exact: every value came from fp32


def _as_in_training(encoding: Encoding, probes: Probes, dtype: torch.dtype) -> Outputs:
    """burnish's own decoding and resizing, then each part in turn, one text at a time."""
    model, processor, preprocessing = encoding.model, encoding.processor, encoding.preprocessing

    def alone(text: str) -> list[Tensor]:
        return [torch.tensor(rows) for rows in processor.pad(processor.token_ids([text])).values()]

    def targets(texts: list[str]) -> Tensor:
        return torch.cat([model.target_head(model.text_vectors(ids, mask), ids) for ids, mask in map(alone, texts)])

    pixels = preprocessing.normalised(torch.stack([preprocessing.load(path) for path in probes.images]), dtype)
    visual = model.visual_tokens(pixels)
    images, texts = model.predictor(visual), targets(probes.texts)
    outputs: Outputs = {
        "pixel_values": pixels,
        "input_ids": torch.tensor(processor.pad(processor.token_ids(probes.texts))["input_ids"]),
        "image_embeds": normalize(images),
        "text_embeds": normalize(texts),
        "logits_per_image": model.logit_scale.exp() * normalize(images) @ normalize(texts).T + model.logit_bias,
        "one image's features": images[:1],
        "one text's features": texts[:1],
    }
    to_write = {"captions": images}
    if model.config.answers:
        questions = [model.question_tokens(*alone(question)) for question in _PROBE_QUESTIONS]
        answers = torch.cat([model.predictor(tokens[None], question) for tokens, question in zip(visual, questions)])
        nearest = (answers @ normalize(targets(model.config.answers[:_ANSWERS_PROBED])).T).argmax(dim=1)
        outputs |= {"answer vectors": answers, "answers": [model.config.answers[position] for position in nearest]}
        to_write["free answers"] = answers
    if (decoder := model.text_decoder) is not None:
        outputs["decoder logits"] = decoder.logits(decoder(normalize(images), torch.tensor([[0, 1]] * len(images))))
        for name, vectors in to_write.items():
            outputs[name] = [processor.batch_decode(decoder.write(vector[None]))[0] for vector in vectors]
    return outputs


def towers_package(folder: Path, base_models: list[str]) -> Package:
    package = copy_package(folder)
    assert package.stored
    outputs = {name: package.stored.outputs[name] for name in _TOWER_OUTPUTS}
    stored = replace(
        package.stored, outputs=outputs, tolerances={name: package.stored.tolerances[name] for name in outputs}
    )

    def write(out: Path) -> None:
        of_the_model = ("config.json", "model", f"{PROBE_FOLDER}/")
        copy_files((name for name in read_manifest(folder).files if not name.startswith(of_the_model)), folder, out)
        loaded = load_release(folder)
        pixels = {"pixel_values": torch.zeros_like(torch.as_tensor(outputs["pixel_values"])[:2])}
        tokens = dict(loaded.processor(text=["one two three four", "five"], return_tensors="pt"))
        lengths = [] if loaded.processor.fixed_length else ["tokens"]
        for side, inputs, free in (("image", pixels, ["batch"]), ("text", tokens, ["batch", *lengths])):
            write_onnx(out / f"{side}_tower.onnx", _Tower(loaded.model, side), inputs, ["embeds", "features"], free)

    card = Card(
        summary="The two towers of a VL-JEPA model, as ONNX. Each gives `embeds`, unit vectors in one space of images "
        "and texts, and `features`, the same before they are scaled to unit length.",
        snippet=_TOWERS_SNIPPET,
        pipeline_tag="zero-shot-image-classification",
        base_models=base_models,
        tags=["vl-jepa", "onnx"],
        limits=["The towers do not answer questions or write text."],
        library="onnx",
    )
    return replace(package, runner="vljepa_onnx", write=write, card=card, stored=stored)


class _Tower(nn.Module):
    def __init__(self, model: nn.Module, side: str) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        inputs = (values,) if mask is None else (values, mask)
        features = getattr(self.model, f"get_{self.side}_features")(*inputs).pooler_output
        return normalize(features, dim=1), features
