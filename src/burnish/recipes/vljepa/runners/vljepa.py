"""A VL-JEPA release, used as its card says."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from runners.strict import load_model
from torch.nn.functional import normalize
from transformers import AutoImageProcessor, AutoModel, AutoProcessor, AutoTokenizer, pipeline


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    model = load_model(AutoModel, folder, device, trust_remote_code=True)
    pictures = [Image.open(path) for path in images]
    inputs = processor(images=pictures, text=texts, padding=True, return_tensors="pt").to(device)
    outputs = model(**inputs)
    one_image = processor(images=pictures[0], return_tensors="pt").to(device)
    one_text = processor(text=texts[0], return_tensors="pt").to(device)
    found = {
        "pixel_values": inputs["pixel_values"],
        "input_ids": inputs["input_ids"],
        "image_embeds": outputs.image_embeds,
        "text_embeds": outputs.text_embeds,
        "logits_per_image": outputs.logits_per_image,
        "one image's features": model.get_image_features(**one_image).pooler_output,
        "one text's features": model.get_text_features(**one_text).pooler_output,
    }
    if model.config.finds_captions and "AutoModelForZeroShotImageClassification" in model.config.auto_map:
        parts = {
            "tokenizer": AutoTokenizer.from_pretrained(folder, trust_remote_code=True),
            "image_processor": AutoImageProcessor.from_pretrained(folder, trust_remote_code=True),
        }
        classifier = pipeline("zero-shot-image-classification", model, device=device, **parts)
        scored = classifier(pictures[0], candidate_labels=texts, hypothesis_template="{}")
        scores = {each["label"]: each["score"] for each in scored}
        found["probabilities by the pipeline"] = torch.tensor([[scores[text] for text in texts]])
    asked = processor(images=pictures, question=options.get("questions"), return_tensors="pt").to(device)
    if "questions" in options:
        found["answer vectors"] = model.get_image_features(**asked).pooler_output
        found["answer_embeds"] = normalize(found["answer vectors"])
        candidates = processor(text=model.config.answers[: options["candidates"]], return_tensors="pt").to(device)
        nearest = model(**asked, **candidates).logits_per_image.argmax(dim=1)
        found["answers"] = [model.config.answers[position] for position in nearest]
    if options.get("writes"):
        opening = model.text_decoder(outputs.image_embeds, inputs["input_ids"].new_tensor([[0, 1]] * len(pictures)))
        found["decoder logits"] = model.text_decoder.logits(opening)
        found["captions"] = processor.batch_decode(model.generate(inputs["pixel_values"]))
        if "questions" in options:
            found["free answers"] = processor.batch_decode(model.generate(**asked))
    return found
