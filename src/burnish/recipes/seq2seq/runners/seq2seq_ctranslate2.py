"""A text-to-text model through CTranslate2, used as its card says."""

import json
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from transformers import AutoTokenizer


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    config, settings = (json.loads((folder / f"{name}config.json").read_bytes()) for name in ("", "generation_"))
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    translator = ctranslate2.Translator(str(folder), device.partition(":")[0], intra_threads=torch.get_num_threads())
    inputs = tokenizer([config["prefix"] + text for text in texts], truncation=True).input_ids
    targets = tokenizer(text_target=options["targets"]).input_ids
    sources, first = list(map(tokenizer.convert_ids_to_tokens, inputs)), settings.get("forced_bos_token_id")

    def generate(beams: int) -> list[str]:
        opening = None if first is None else [tokenizer.convert_ids_to_tokens([first])] * len(sources)
        lengths = {"max_input_length": 0, "min_decoding_length": 0, "max_decoding_length": settings["max_new_tokens"]}
        results = translator.translate_batch(sources, opening, beam_size=beams, **lengths)
        answers = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(answers, skip_special_tokens=True)

    scored = translator.score_batch(sources, list(map(tokenizer.convert_ids_to_tokens, targets)), max_input_length=0)
    scores = [score for each in scored for score in each.log_probs[:-1]]  # the runtime adds an end token
    return {
        "input_ids": torch.tensor([token for ids in inputs for token in ids]),
        "target_ids": torch.tensor([token for ids in targets for token in ids]),
        "generation_settings": [f"{name}={settings.get(name)}" for name in options["generation_settings"]],
        "log-probabilities of the targets": torch.tensor(scores),
        "greedy text": generate(1),
        "generated_text": generate(settings.get("num_beams") or 1),
    }
