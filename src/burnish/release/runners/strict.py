"""`from_pretrained` fills missing tensors with noise and only logs it. A check has to raise."""

from pathlib import Path
from typing import Any

import torch


def load_model(auto_class: Any, folder: Path, device: str, **options: Any) -> Any:
    options = {"dtype": torch.float32, "trust_remote_code": False, "use_kernels": False, **options}
    model, loaded = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if keys := sorted(map(str, loaded[kind])):
            raise ValueError(f"{len(keys)} {kind.replace('_', ' ')}: {', '.join(keys[:5])}")
    return model.to(device).eval()
