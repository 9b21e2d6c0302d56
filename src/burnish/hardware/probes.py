"""Short timings of this machine, kept in the cache so that every run makes the same choice."""

import hashlib
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

from burnish import files
from burnish.errors import BurnishError


def remembered(question: str, device: torch.device, measure: Callable[[], float], *, fresh: bool = False) -> float:
    key = f"{question}; {_device_name(device)}; torch {torch.__version__}"
    path = files.cache_root() / "probes" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not fresh:
        with suppress(BurnishError, LookupError, TypeError, ValueError):
            return float(files.read_json(path)["value"])
    value = measure()
    with suppress(BurnishError):  # without a cache, it is measured again next time
        files.write_json(path, {"format": 1, "probe": key, "value": value})
    return value


def linear_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s, from the fastest of a few products, since a busy machine only ever slows one down."""
    size = {"cpu": 1024, "mps": 2048}.get(device.type, 8192)
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.rand(2, size, size, generator=generator) - 0.5).to(device, dtype)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.15):
        started = time.perf_counter()
        functional.linear(inputs, weight)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


@cache
def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{device.type} {name} {torch.backends.cpu.get_cpu_capability()}"
