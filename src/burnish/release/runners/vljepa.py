from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoModel, AutoProcessor

from .strict import load_model


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    model = load_model(AutoModel, folder, device, trust_remote_code=True)
    pictures = [Image.open(path) for path in images]
    inputs = processor(images=pictures, text=texts, padding=True, return_tensors="pt").to(device)
    outputs = model(**inputs)
    one_image = processor(images=pictures[0], return_tensors="pt").to(device)
    one_text = processor(text=texts[0], return_tensors="pt").to(device)
    return {
        "pixel_values": inputs["pixel_values"],
        "input_ids": inputs["input_ids"],
        "image_embeds": outputs.image_embeds,
        "text_embeds": outputs.text_embeds,
        "logits_per_image": outputs.logits_per_image,
        "one image's features": model.get_image_features(**one_image).pooler_output,
        "one text's features": model.get_text_features(**one_text).pooler_output,
    }
