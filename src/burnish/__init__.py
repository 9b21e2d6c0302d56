"""Your own data in, a measured and verified model out.

The names in `__all__` are the public interface. They load on first use, so that `import burnish` costs nothing.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish._aliases import MovedModules

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())


_HOMES = {
    "BurnishError": "burnish.errors",
    "Callback": "burnish.engine.callbacks",
    "Run": "burnish.runs",
    "Trainer": "burnish.api.fit",
    "check": "burnish.api.check",
    "evaluate": "burnish.api.evaluate",
    "export": "burnish.api.export",
    "fit": "burnish.api.fit",
    "load": "burnish.inference",
    "resume": "burnish.api.train",
    "train": "burnish.api.train",
    "verify": "burnish.api.verify",
}

__all__ = [
    "BurnishError",
    "Callback",
    "Run",
    "Trainer",
    "check",
    "evaluate",
    "export",
    "fit",
    "load",
    "resume",
    "train",
    "verify",
]

if TYPE_CHECKING:
    from burnish.api.check import check
    from burnish.api.evaluate import evaluate
    from burnish.api.export import export
    from burnish.api.fit import Trainer, fit
    from burnish.api.train import resume, train
    from burnish.api.verify import verify
    from burnish.engine.callbacks import Callback
    from burnish.errors import BurnishError
    from burnish.inference import load
    from burnish.runs import Run


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("burnish.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "models"]
