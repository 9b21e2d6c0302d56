"""16-bit weights. A release is written and checked in fp32 first, so that rounding cannot hide a fault."""

import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.files import read_json, staged_file, write_json
from burnish.hardware.machine import DTYPES
from burnish.release.onnx_file import round_onnx
from burnish.release.package import Outputs
from burnish.release.parity import Row, decides

_STORED_AS = {"BF16": "bf16", "F16": "fp16"}
_MOST_RELATIVE_ERROR = {"bf16": 0.05, "fp16": 0.01}
_TENSORS_PER_MAPPING = 32


def round_weights(folder: Path, dtype: str) -> None:
    for path in list(folder.glob("*.onnx")):
        round_onnx(path, DTYPES[dtype])
    for path in list(folder.glob("*.safetensors")):
        _round_safetensors(path, DTYPES[dtype])
    if (folder / "config.json").is_file():
        config = read_json(folder / "config.json")
        for section in (config, *(value for value in config.values() if isinstance(value, dict))):
            if "dtype" in section:
                section["dtype"] = str(DTYPES[dtype]).removeprefix("torch.")
        write_json(folder / "config.json", config)


def _round_safetensors(path: Path, dtype: torch.dtype) -> None:
    with safe_open(path, "pt") as file:
        names = list(file.keys())
    rounded = {}
    for start in range(0, len(names), _TENSORS_PER_MAPPING):
        with safe_open(path, "pt") as file:  # anew each time, so that the fp32 file is never in memory whole
            for name in names[start : start + _TENSORS_PER_MAPPING]:
                tensor = file.get_tensor(name)
                rounded[name] = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
    with staged_file(path) as aside:
        save_file(rounded, aside, {"format": "pt"})


def stored_dtype(folder: Path) -> str:
    """bf16 or fp16 where a folder's weights are in that type, and otherwise fp32."""
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:  # by pattern, since a damaged file is for the check itself to find
            if found := re.search(rb'"dtype": ?"(BF16|F16)"', file.read(1 << 16)):
                return _STORED_AS[found[1].decode()]
    return "fp32"


def compare_rounded(expected: Outputs, found: Outputs, dtype: str) -> list[Row]:
    """How far rounding moved each of the model's outputs, as a share of that output's size."""
    rows, limit = [], _MOST_RELATIVE_ERROR[dtype]
    for name, value in expected.items():
        if decides(name) and isinstance(value, Tensor) and value.is_floating_point() and "pixel" not in name:
            other, title = found.get(name), f"{name}, {dtype} weights"
            if not isinstance(other, Tensor) or other.shape != value.shape:
                rows.append(Row(title, False, note="the release does not give this output, in this shape"))
            elif not (other.isfinite().all() and value.isfinite().all()):
                rows.append(Row(title, False, tolerance=limit, note="NaN or infinity"))
            else:
                error = float((other.double() - value).norm() / value.double().norm().clamp_min(1e-30))
                rows.append(Row(title, error <= limit, error, limit, "relative"))
    return rows
