"""A VL-JEPA's release: its files, its reference outputs, and its card."""

from pathlib import Path

import torch

from burnish.inference.vljepa_encoding import Encoding
from burnish.models.vljepa import modeling_vljepa, processing_vljepa
from burnish.models.vljepa.build import save_release
from burnish.readers import picture
from burnish.release.package import Card, Outputs, Package, Probes
from burnish.release.shipped_code import ship

SHIPPED = (modeling_vljepa, processing_vljepa, picture)

_PROBE_TEXTS = [
    "A Red Circle.",
    "two dogs run along the beach, one with a ball",
    "Café 北京 #7",
    "a very long text, " * 150,
]

_SNIPPET = """
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
model = AutoModel.from_pretrained(path, trust_remote_code=True)

texts = ["a dog on the grass", "a red circle"]
inputs = processor(images=[Image.open("photo.jpg")], text=texts, padding=True, return_tensors="pt")
with torch.no_grad():
    outputs = model(**inputs)  # image_embeds, text_embeds, logits_per_image
print(dict(zip(texts, outputs.logits_per_image.softmax(dim=1)[0].tolist())))
"""


def package(encoding: Encoding, base_models: list[str]) -> Package:
    def write(folder: Path) -> None:
        save_release(encoding.model, encoding.processor, folder)
        ship(SHIPPED, folder)

    height, width = encoding.preprocessing.size
    card = Card(
        summary="A VL-JEPA model. It puts images and texts into one space, for search and for open-label "
        "classification, and is used as CLIP is. Its three Python files are those that it was trained with.",
        snippet=_SNIPPET,
        pipeline_tag="zero-shot-image-classification",
        base_models=base_models,
        tags=["vl-jepa", "image-text-retrieval"],
        limits=[
            f"Whole images are resized to {width} x {height}, and texts are cut at "
            f"{encoding.processor.max_text_tokens} tokens.",
            "It was measured only on data like its training data.",
        ],
    )
    return Package("vljepa", write, lambda probes, dtype: _reference(encoding, probes, dtype), card, _PROBE_TEXTS)


def _reference(encoding: Encoding, probes: Probes, dtype: torch.dtype) -> Outputs:
    """As in training: burnish's own decoding and resizing, then each part in turn, one text at a time."""
    model, processor, preprocessing = encoding.model, encoding.processor, encoding.preprocessing
    pixels = preprocessing.normalised(torch.stack([preprocessing.load(path) for path in probes.images]), dtype)
    ids = processor.token_ids(probes.texts)
    alone = [{name: torch.tensor(rows) for name, rows in processor.pad([row]).items()} for row in ids]
    model.to("cpu", dtype).eval()
    try:
        images = model.predictor(model.visual_tokens(pixels))
        texts = model.target_head(torch.cat([model.text_vectors(**inputs) for inputs in alone]))
        image_embeds, text_embeds = (side / side.norm(dim=1, keepdim=True).clamp(min=1e-12) for side in (images, texts))
        logits = model.logit_scale.exp() * image_embeds @ text_embeds.T + model.logit_bias
    finally:
        model.float()  # exact: every value came from fp32
    return {
        "pixel_values": pixels,
        "input_ids": torch.tensor(processor.pad(ids)["input_ids"]),
        "image_embeds": image_embeds,
        "text_embeds": text_embeds,
        "logits_per_image": logits,
        "one image's features": images[:1],
        "one text's features": texts[:1],
    }
