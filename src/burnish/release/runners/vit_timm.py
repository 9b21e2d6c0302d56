"""A vision transformer through timm's factory and its own transform, with the refine head where the file has one."""

from pathlib import Path
from runpy import run_path
from typing import Any

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from .views import Views, ask, joined


def run(folder: Path, images: list[Path], texts: list[str], options: dict[str, Any], device: str) -> dict[str, Tensor]:
    head_file, head = folder / "refine_head.py", torch.nn.Identity()
    model = timm.create_model(f"local-dir:{folder}", pretrained=not head_file.exists(), num_classes=0)
    if head_file.exists():
        state = load_file(folder / "model.safetensors")
        own = {name.removeprefix("head."): state.pop(name) for name in list(state) if name.startswith("head.")}
        head = run_path(str(head_file))["RefineHead"].from_tensors(own).to(device)
        model.load_state_dict(state)
    model.to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path in images])

    def views_of(batch: Tensor) -> Views:
        tokens = model.forward_features(batch.to(device))
        return joined(head(model.forward_head(tokens)), tokens[:, model.num_prefix_tokens :])

    return ask(views_of, model, pixels, options)
