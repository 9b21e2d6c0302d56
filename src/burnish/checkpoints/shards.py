"""Sharded tensors, written by `torch.distributed.checkpoint` as safetensors files with each piece's place in them."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from burnish import files
from burnish.checkpoints.pieces import Piece, Pieces
from burnish.ranks import Team

_FILE_BYTES = 1 << 27  # the writer holds a second and a third copy of the file that it is making
_PLACES = "DCP_SHARDING_INFO"


def write_shards(
    parts: Mapping[str, Mapping[str, Tensor]], folder: Path, aside: Path | None, team: Team
) -> dict[str, str]:
    """Every rank calls this, and the first knows the temporary folder `aside`. Returns each file's checksum."""
    if not parts:
        return {}
    from torch import distributed
    from torch.distributed import checkpoint

    named: list[Any] = [aside and aside.name]
    distributed.broadcast_object_list(named, 0, team.saving)
    aside = folder.with_name(named[0])
    for part, tensors in parts.items():
        writer = checkpoint.HuggingFaceStorageWriter(str(aside / part), _files_of(tensors), save_distributed=True)
        writer.per_thread_copy_ahead = 0  # the tensors are on the host, and this thread must not wake the first GPU
        with files.writing(folder / part):
            try:
                checkpoint.save(dict(tensors), storage_writer=writer, process_group=team.saving)
            except checkpoint.CheckpointException as failures:  # raised on every rank, and no Exception
                raise next(iter(failures.failures.values()))[0] from None
    own = aside.glob(f"*/shard-{team.rank + 1:05d}-*.safetensors")
    digests: list[Any] = [None] * team.size
    distributed.all_gather_object(digests, {f"{f.parent.name}/{f.name}": files.sha256(f) for f in own}, team.saving)
    return {name: digest for some in digests for name, digest in sorted(some.items())}


def read_shards(paths: Iterable[Path]) -> dict[str, Pieces]:
    """Only the files' headers are read. It needs no process group, however many ranks wrote them."""
    tensors: dict[str, Pieces] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name, place in json.loads(file.metadata()[_PLACES]).items():
                header, offsets = file.get_tensor(name), place["saved_offsets"]
                ends = [offset + size for offset, size in zip(offsets, header.shape)]
                whole = tensors.setdefault(name, Pieces(torch.Size(ends), header.dtype, []))
                whole.shape = torch.Size(map(max, whole.shape, ends))
                whole.pieces.append(Piece(offsets, header.shape, partial(_read, path, name)))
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
