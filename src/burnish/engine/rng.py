"""The global random generators, as state that a checkpoint can hold."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from burnish.data.order import derive_seed


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def part_from_first(rank: int) -> None:
    """Ranks that were seeded alike would draw the same dropout. The first keeps the draws of a single process."""
    if rank:
        seed_all(derive_seed(int(torch.randint(2**62, (), device="cpu")), rank))


def capture_torch(device: torch.device) -> dict[str, Any]:
    """Only torch's generators, which is cheap enough for every step."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def capture(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    return capture_torch(device) | {"python": (version, np.array(words), spare), "numpy": np.random.get_state()}


def restore(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        np.random.set_state(states["numpy"])


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    states = capture(device)
    try:
        yield
    finally:
        restore(states, device)
