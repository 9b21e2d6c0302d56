"""Which runtime a model's folder is for."""

from pathlib import Path

ONNX, CTRANSLATE2 = "onnx", "ctranslate2"
RUNTIME_NAMES = {ONNX: "an ONNX", CTRANSLATE2: "a CTranslate2"}


def has_torch_weights(folder: Path) -> bool:
    if shards := [*folder.glob("model-*-of-*.safetensors"), *folder.glob("pytorch_model-*-of-*.bin")]:
        return len(shards) >= int(shards[0].stem.rpartition("-")[2])
    return (folder / "model.safetensors").is_file() or (folder / "pytorch_model.bin").is_file()


def runtime_of(folder: Path) -> str | None:
    """None for PyTorch."""
    if has_torch_weights(folder):
        return None
    return ONNX if any(folder.glob("*.onnx")) else CTRANSLATE2 if (folder / "model.bin").is_file() else None
