"""How much memory the process holds, and how glibc hands it out."""

import ctypes
import platform
import sys
from functools import cache

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20
_ALLOWED_GROWTH = 384 * _MIB


def peak_memory() -> int:
    """In bytes: this process's peak, or its accelerator's where that is higher."""
    if sys.platform == "win32":
        host = psutil.Process().memory_info().peak_wset
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if torch.cuda.is_initialized():
        return max(host, *(torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count())))
    return max(host, torch.mps.driver_allocated_memory()) if torch.backends.mps.is_available() else host


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own; MPS and the CPU say it in words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default glibc returns each large freed tensor to the kernel, and the next step faults its pages in again."""
    if glibc := _glibc():
        if not glibc.mallopt(_M_MMAP_THRESHOLD, 128 * _MIB):
            glibc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # the most that older versions accept
        glibc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)


class HeapBound:
    """Kept memory fragments when shapes vary. Called between steps, this returns it once it outgrows a step's needs."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._needed: int | None = None

    def __call__(self) -> None:
        if _glibc():
            held = self._process.memory_info().rss
            if self._needed is None:
                self._needed = held
            elif held > self._needed + _ALLOWED_GROWTH:
                self.release()

    def release(self) -> None:
        """For when other work follows the steps. Its large tensors are mapped afresh, beside what the heap keeps."""
        if self._needed is not None and (glibc := _glibc()):
            glibc.malloc_trim(0)
            self._needed = None
