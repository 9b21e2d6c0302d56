"""A VL-JEPA through the code in its ONNX folder. An older one has none, and goes through its processor."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from runners.onnx_session import open_session
from runners.shipped_runtime import has_runtime, import_runtime
from torch import Tensor
from transformers import AutoProcessor


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    if not has_runtime(folder):
        return _through_processor(folder, images, texts, device)
    model = import_runtime(folder, "image_text", device).ImageTextModel(folder, torch.get_num_threads())
    pixels, tokens = model.processor(images), model.padded(model.token_ids(texts))
    arrays = {
        "pixel_values": pixels,
        "input_ids": tokens["input_ids"],
        "image_embeds": model.embed_images(images),
        "text_embeds": model.embed_texts(texts),
        "one image's features": model.image_tower(pixel_values=pixels)["features"][:1],
        "one text's features": model.text_tower(**tokens)["features"][:1],
    }
    written = {}
    if "questions" in options:
        arrays["answer_embeds"] = model.embed_answers(images, options["questions"])
        candidates = model.config["answers"][: options["candidates"]]
        nearest = np.argmax(model.probabilities(arrays["answer_embeds"], candidates), axis=1)
        written["answers"] = [candidates[position] for position in nearest]
    if options.get("writes"):
        written["captions"] = model.write(arrays["image_embeds"])
        written |= {"free answers": model.write(arrays["answer_embeds"])} if "questions" in options else {}
    return {name: torch.from_numpy(values) for name, values in arrays.items()} | written


def _through_processor(folder: Path, images: list[Path], texts: list[str], device: str) -> dict[str, Tensor]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    image_tower, text_tower = (open_session(folder / f"{side}_tower.onnx", device) for side in ("image", "text"))
    pictures = processor(images=[Image.open(path) for path in images], return_tensors="pt")
    tokens = processor(text=texts, return_tensors="pt")
    return {
        "pixel_values": pictures["pixel_values"],
        "input_ids": tokens["input_ids"],
        "image_embeds": image_tower(**pictures)["embeds"],
        "text_embeds": text_tower(**tokens)["embeds"],
        "one image's features": image_tower(pixel_values=pictures["pixel_values"][:1])["features"],
        "one text's features": text_tower(**processor(text=texts[0], return_tensors="pt"))["features"],
    }
