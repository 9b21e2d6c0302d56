"""Networks, their builders, and the key layouts of other libraries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.models.vit.build import build_student_teacher, load_teacher

__all__ = ["build_student_teacher", "load_teacher"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # on first use, so that importing a sibling module stays cheap
        return getattr(import_module("burnish.models.vit.build"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
