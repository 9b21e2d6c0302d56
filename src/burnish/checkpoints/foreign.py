"""A folder in the default format of `torch.distributed.checkpoint`, as Meta's DINOv3 trainer writes them.

Its index is a pickle, which torch's own reader would run. Here every class that it names is replaced by an inert
record, so no code of the file's choosing is imported or called.
"""

import io
import math
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.checkpoints.shards import Shard, ShardedTensor
from burnish.errors import InputError

INDEX = ".metadata"


def read_foreign(folder: Path) -> dict[str, ShardedTensor]:
    """Each tensor by its dotted name, not yet read. Whatever is not a tensor is passed over."""
    try:
        with open(folder / INDEX, "rb") as file:
            index = _InertUnpickler(file).load().state
        places = {
            (key.state["fqn"], tuple(key.state.get("offset") or ())): place.state
            for key, place in index["storage_data"].items()
        }
        return {
            name: _sharded(folder, name, entry.state, places)
            for name, entry in index["state_dict_metadata"].items()
            if "chunks" in entry.state
        }
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(f"{folder / INDEX} is not the index of a distributed checkpoint ({error!r}).") from error


class _Record:
    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}.get((module, name), _Record)


def _sharded(folder: Path, name: str, entry: dict[str, Any], places: dict[Any, Any]) -> ShardedTensor:
    shards = [
        Shard(offsets, sizes, partial(_read, folder, name, places[name, offsets], sizes))
        for offsets, sizes in ((chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"])
        if math.prod(sizes)
    ]
    if sum(math.prod(shard.sizes) for shard in shards) != math.prod(entry["size"]):
        raise ValueError(f"the shards of {name} do not fill it")
    return ShardedTensor(torch.Size(entry["size"]), entry["properties"].state[0], shards)


def _read(folder: Path, name: str, place: dict[str, Any], sizes: tuple[int, ...]) -> Tensor:
    path = folder / Path(place["relative_path"]).name
    try:
        with open(path, "rb") as file:
            file.seek(place["offset"])
            return torch.load(io.BytesIO(file.read(place["length"])), "cpu", weights_only=True).reshape(sizes)
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is cut short, compressed, or holds more than a tensor"
        raise InputError(f"Cannot read {name} from {path}: {cause}. Copy the whole folder again.") from error
