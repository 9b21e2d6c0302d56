"""A text-to-text model through the code in its ONNX folder."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from runners.shipped_runtime import import_runtime
from transformers import AutoTokenizer


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Any]:
    runtime = import_runtime(folder, "text_to_text", device)
    model = runtime.TextGenerator(folder, torch.get_num_threads())
    inputs, settings = model.token_ids(texts), model.generation
    targets = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(text_target=options["targets"]).input_ids
    decoding, rows, steps = runtime.Decoding(model, inputs), list(range(len(inputs))), []
    for step in range(max(map(len, targets))):
        tokens = [ids[min(step, len(ids)) - 1] if step else settings["decoder_start_token_id"] for ids in targets]
        steps.append(decoding.logits(rows, tokens))
    logits = torch.from_numpy(np.concatenate([row[: len(ids)] for row, ids in zip(np.stack(steps, 1), targets)]))
    return {
        "input_ids": torch.tensor([token for ids in inputs for token in ids]),
        "logits": logits,
        "logits of the targets": logits.gather(1, torch.tensor([[token] for ids in targets for token in ids])),
        "generation_settings": [f"{name}={settings.get(name)}" for name in options["generation_settings"]],
        "generated_text": model.generate(texts),
    }
