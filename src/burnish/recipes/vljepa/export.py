"""A VL-JEPA's release for transformers: its reference outputs and its card."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from burnish.models.vljepa.hubs import IMAGE, TEXT
from burnish.recipes.vljepa.build import save_release
from burnish.recipes.vljepa.encoding import Encoding
from burnish.release.intensity import with_intensity
from burnish.release.package import Card, Outputs, Package, Probes

_PROBE_TEXTS = [
    "A Red Circle.",
    "two dogs run along the beach, one with a ball",
    "Café 北京 #7",
    "a very long text, " * 150,
]

PROBE_QUESTIONS = ["Is it red?", "How many shapes are there in the upper left part of this picture?", "where"]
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
_ELSEWHERE = (
    ' It also works in `pipeline("zero-shot-image-classification", path, trust_remote_code=True)`, and for images and '
    "texts in `SentenceTransformer(path, trust_remote_code=True)`."
)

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


def package(encoding: Encoding, base_models: list[str]) -> Package:
    write = partial(save_release, encoding.model, encoding.processor)
    config = encoding.model.config
    options: dict[str, Any] = {}
    if config.answers:
        options |= {"questions": PROBE_QUESTIONS, "candidates": _ANSWERS_PROBED}
    if config.text_decoder:
        options["writes"] = True
    card = _card(encoding, base_models)
    plain = Package("vljepa", write, partial(_reference, encoding), card, _PROBE_TEXTS, options=options)
    return with_intensity(plain, encoding.preprocessing.intensity)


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
    if encoding.model.hubs is not None and encoding.model.hubs.strength > 0:
        limits.append(
            "Its vectors are corrected for hubs, by cluster centres of the training images' and texts' vectors, which "
            "are among its weights. The correction suits data like that."
        )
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
        "Its Python files are those that it was trained with." + _ELSEWHERE * config.finds_captions,
        snippet=snippet,
        pipeline_tag="zero-shot-image-classification" if config.finds_captions else "visual-question-answering",
        in_pipeline=config.finds_captions,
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
    images, texts = model.corrected(model.predictor(visual), IMAGE), model.corrected(targets(probes.texts), TEXT)
    outputs: Outputs = {
        "pixel_values": pixels,
        "input_ids": torch.tensor(processor.pad(processor.token_ids(probes.texts))["input_ids"]),
        "image_embeds": normalize(images),
        "text_embeds": normalize(texts),
        "logits_per_image": model.logit_scale.exp() * normalize(images) @ normalize(texts).T + model.logit_bias,
        "one image's features": images[:1],
        "one text's features": texts[:1],
    }
    if model.config.finds_captions:
        logits: Any = outputs["logits_per_image"]
        outputs["probabilities by the pipeline"] = logits[:1].softmax(dim=1)
    to_write = {"captions": images}
    if model.config.answers:
        questions = [model.question_tokens(*alone(question)) for question in PROBE_QUESTIONS]
        answers = torch.cat([model.predictor(tokens[None], question) for tokens, question in zip(visual, questions)])
        nearest = (answers @ normalize(targets(model.config.answers[:_ANSWERS_PROBED])).T).argmax(dim=1)
        outputs |= {"answer vectors": answers, "answers": [model.config.answers[position] for position in nearest]}
        to_write["free answers"] = answers
    if (decoder := model.text_decoder) is not None:
        outputs["decoder logits"] = decoder.logits(decoder(normalize(images), torch.tensor([[0, 1]] * len(images))))
        for name, vectors in to_write.items():
            outputs[name] = [processor.batch_decode(decoder.write(vector[None]))[0] for vector in vectors]
    return outputs
