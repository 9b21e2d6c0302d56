"""The code that an ONNX release carries."""

import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_FOLDER = "burnish_onnx"


def has_runtime(folder: Path) -> bool:
    return (folder / _FOLDER).is_dir()


def import_runtime(folder: Path, module: str, device: str = "cpu") -> Any:
    """From a copy of its source files alone. Those have been checked, and a compiled file beside them has not."""
    if device != "cpu":
        raise RuntimeError(f"this release runs on the CPU, not on {device}; try --device cpu")
    copy = Path(tempfile.mkdtemp(prefix="shipped_", dir=".")).absolute()
    for path in (folder / _FOLDER).glob("*.py"):
        shutil.copyfile(path, copy / path.name)
    sys.modules[copy.name] = ModuleType(copy.name)
    sys.modules[copy.name].__path__ = [str(copy)]
    return import_module(f"{copy.name}.{module}")
