"""Settings of the whole process that make a CPU train faster. Importing burnish and loading a model change none."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20


def tune() -> None:
    """For a process that burnish owns, before it imports torch, which reads these variables once."""
    with suppress(OSError):  # only where Linux gives huge pages on request: elsewhere torch would warn
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    keep_freed_memory()


@contextmanager
def tuned_for_training() -> Iterator[None]:
    """The threads are put back afterwards. glibc has no way to read its settings, so those stay."""
    import torch

    keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(within_quota(threads))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def within_quota(threads: int) -> int:
    """torch counts the host's cores, so in a container with a CPU quota its threads would wait for each other."""
    if "OMP_NUM_THREADS" not in os.environ:
        with suppress(OSError, ValueError):
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            return min(threads, math.ceil(int(quota) / int(period)))
    return threads


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default glibc returns each large freed tensor to the kernel, and the next step faults its pages in again."""
    if library := glibc():
        if not library.mallopt(_M_MMAP_THRESHOLD, 128 * _MIB):
            library.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # the most that older versions accept
        library.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)
