"""An ONNX file as a function of tensors."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor


def open_session(path: Path, device: str) -> Callable[..., dict[str, Tensor]]:
    kind, _, index = device.partition(":")
    provider = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}.get(kind)
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(f"this ONNX Runtime cannot run on {device}; try --device cpu")
    choices = {"device_id": int(index or 0), "use_tf32": 0} if kind == "cuda" else {}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=[(provider, choices)])
    names = [output.name for output in session.get_outputs()]

    def call(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
        return {name: torch.from_numpy(output) for name, output in zip(names, outputs)}

    return call
