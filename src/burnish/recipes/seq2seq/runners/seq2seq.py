"""A text-to-text release, used as its card says."""

from pathlib import Path
from typing import Any

import torch
from runners.strict import load_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer


def run(
    folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str
) -> dict[str, torch.Tensor | list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model = load_model(AutoModelForSeq2SeqLM, folder, device)
    prefix = getattr(model.config, "prefix", None) or ""
    inputs = tokenizer([prefix + text for text in texts], padding=True, truncation=True, return_tensors="pt").to(device)
    targets = tokenizer(text_target=options["targets"], padding=True, return_tensors="pt").to(device)
    is_target = targets.attention_mask.bool()
    generation = model.generation_config
    start = torch.full_like(targets.input_ids[:, :1], generation.decoder_start_token_id)
    logits = model(**inputs, decoder_input_ids=torch.cat([start, targets.input_ids[:, :-1]], 1)).logits
    return {
        "input_ids": inputs.input_ids[inputs.attention_mask.bool()],
        "truncation": [f"{tokenizer.model_max_length} tokens, cut on the {tokenizer.truncation_side}"],
        "target_ids": targets.input_ids[is_target],
        "decoded_targets": tokenizer.batch_decode(targets.input_ids, skip_special_tokens=True),
        "logits": logits[is_target],
        "logits of the targets": logits[is_target].gather(1, targets.input_ids[is_target][:, None]),
        "generation_settings": [f"{name}={getattr(generation, name)}" for name in options["generation_settings"]],
        "generated_text": tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True),
    }
