"""Whether to shard a model, and over how many ranks."""

import psutil
import torch

from burnish.config.shared import ParallelSettings
from burnish.errors import InputError

# Of a device's memory. The rest is for activations, and for the whole copy that evaluation makes of a sharded model.
_SHARE_FOR_STATE = 0.3


def state_bytes(trained: int, frozen: int) -> int:
    """Weights, gradients and Adam's two moments, in fp32."""
    return 16 * trained + 4 * frozen


def device_memory(device: torch.device, ranks_on_node: int) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total // ranks_on_node)


def choose_shards(settings: ParallelSettings, state: int, memory: int, ranks: int, ranks_on_node: int) -> int:
    """The ranks that are to share one copy of `state` bytes. With 1, each has its own."""
    room = _SHARE_FOR_STATE * memory
    fits_whole = settings.shard_size is None and state <= room
    if ranks == 1 or settings.strategy == "ddp" or (settings.strategy == "auto" and fits_whole):
        return 1
    possible = [size for size in range(2, ranks + 1) if ranks % size == 0]
    if settings.shard_size is None:  # within a node where that is enough, since its own links are the fastest
        return next((size for size in possible if size % ranks_on_node == 0 and state / size <= room), ranks)
    if settings.shard_size not in possible:
        raise InputError(
            f"parallel.shard_size is {settings.shard_size}, which does not divide the {ranks} ranks. "
            f"Choose one of: {', '.join(map(str, possible))}."
        )
    return settings.shard_size


def describe_shards(ranks: int, shards: int) -> str:
    if shards == 1:
        return f"DDP: each of the {ranks} ranks holds the whole model"
    copies = f", in {ranks // shards} groups" * (shards < ranks)
    return f"FSDP: {shards} ranks share one copy of the model{copies}"
