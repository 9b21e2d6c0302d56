"""Sharded tensors, written by `torch.distributed.checkpoint` as safetensors files with each shard's place in them."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from burnish import files
from burnish.distributed import World
from burnish.hardware.sharding import fill, is_sharded


class Shard(NamedTuple):
    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[], Tensor]


@dataclass
class ShardedTensor:
    shape: torch.Size
    dtype: torch.dtype
    shards: list[Shard]

    def __getitem__(self, rows: slice) -> Tensor:
        """Only the shards that hold some of these rows are read."""
        if not self.shape:
            return self.shards[0].read().clone()
        start, stop, _ = rows.indices(self.shape[0])
        joined = torch.empty(max(0, stop - start), *self.shape[1:], dtype=self.dtype)
        for offsets, sizes, read in self.shards:
            low, high = max(start, offsets[0]), min(stop, offsets[0] + sizes[0])
            if low < high:
                others = [slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:])]
                joined[(slice(low - start, high - start), *others)] = read()[low - offsets[0] : high - offsets[0]]
        return joined


def in_memory(stored: Any, like: Tensor | None = None) -> Any:
    """A copy that needs no file. If `like` is sharded, so is every tensor of its shape."""
    if isinstance(stored, Tensor | ShardedTensor):
        if like is not None and is_sharded(like) and stored.shape == like.shape:
            return fill(torch.empty_like(like.detach(), dtype=stored.dtype), stored)
        return stored.clone() if isinstance(stored, Tensor) else stored[:]
    if type(stored) is dict:
        return {key: in_memory(held, like) for key, held in stored.items()}
    if type(stored) in (list, tuple):
        return type(stored)(in_memory(held, like) for held in stored)
    return deque((in_memory(held, like) for held in stored), stored.maxlen) if type(stored) is deque else stored


_FILE_BYTES = 1 << 27  # the writer holds a second and a third copy of the file that it is making
_PLACES = "DCP_SHARDING_INFO"


def write_shards(
    parts: Mapping[str, Mapping[str, Tensor]], folder: Path, aside: Path | None, world: World
) -> dict[str, str]:
    """Every rank calls this, and the first knows the temporary folder `aside`. Returns each file's checksum."""
    if not parts:
        return {}
    from torch import distributed
    from torch.distributed import checkpoint

    named: list[Any] = [aside and aside.name]
    distributed.broadcast_object_list(named, 0, world.saving)
    aside = folder.with_name(named[0])
    for part, tensors in parts.items():
        writer = checkpoint.HuggingFaceStorageWriter(str(aside / part), _files_of(tensors), save_distributed=True)
        writer.per_thread_copy_ahead = 0  # the tensors are on the host, and this thread must not wake the first GPU
        with files.writing(folder / part):
            try:
                checkpoint.save(dict(tensors), storage_writer=writer, process_group=world.saving)
            except checkpoint.CheckpointException as failures:  # raised on every rank, and no Exception
                raise next(iter(failures.failures.values()))[0] from None
    own = aside.glob(f"*/shard-{world.rank + 1:05d}-*.safetensors")
    digests: list[Any] = [None] * world.size
    distributed.all_gather_object(digests, {f"{f.parent.name}/{f.name}": files.sha256(f) for f in own}, world.saving)
    return {name: digest for some in digests for name, digest in sorted(some.items())}


def read_shards(paths: Iterable[Path]) -> dict[str, ShardedTensor]:
    """Only the files' headers are read. It needs no process group, however many ranks wrote them."""
    tensors: dict[str, ShardedTensor] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name, place in json.loads(file.metadata()[_PLACES]).items():
                header, offsets = file.get_tensor(name), place["saved_offsets"]
                ends = [offset + size for offset, size in zip(offsets, header.shape)]
                whole = tensors.setdefault(name, ShardedTensor(torch.Size(ends), header.dtype, []))
                whole.shape = torch.Size(map(max, whole.shape, ends))
                whole.shards.append(Shard(offsets, header.shape, partial(_read, path, name)))
    return tensors


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _files_of(tensors: Mapping[str, Any]) -> dict[str, int]:
    numbers, size = {}, 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + size // _FILE_BYTES
        size += tensor.numel() * tensor.element_size() // tensor.device_mesh.shape[-1]
    return numbers
