"""Large tensors on huge pages, which spares a CPU most of its page faults. torch reads this wish once, at its start."""

import os
from contextlib import suppress

_KERNEL_SETTING = "/sys/kernel/mm/transparent_hugepage/enabled"


def ask_torch_for_them() -> None:
    """Only where Linux gives them on request. Elsewhere it is not needed, or torch would warn."""
    with suppress(OSError), open(_KERNEL_SETTING, "rb") as setting:
        if b"[madvise]" in setting.read():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
