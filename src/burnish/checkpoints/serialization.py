"""Any `state_dict()` as JSON plus named tensors, with no pickle. In the JSON, an object with a `$` key is a tag."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.hardware.sharding import is_sharded, local

_LEFT_OUT = {"$": "left out"}


class StateSerializer:
    def __init__(self, *, copies: bool = False, keeps_whole: bool = True) -> None:
        """With `copies`, training may go on at once. Only one rank `keeps_whole` tensors, which all have alike."""
        self._copies, self._keeps_whole = copies, keeps_whole
        self.tensors: dict[str, Tensor] = {}
        self.sharded: dict[str, Tensor] = {}
        self.left_out: list[str] = []
        """Where there were objects that have no such form. Functions hold no state, and are not listed."""
        self._views: dict[tuple[Any, ...], tuple[str, Any]] = {}
        self._storages: set[int] = set()

    def encode(self, value: Any, name: str = "") -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"$": "array", "value": self.encode(torch.from_numpy(value.copy()), name)}
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), name)
        prefix = f"{name}." if name else ""
        if isinstance(value, Mapping):
            items = {key: self.encode(item, f"{prefix}{key}") for key, item in value.items()}
            if isinstance(value, Counter) or not all(isinstance(key, str) and key != "$" for key in items):
                pairs = [[self.encode(key), item] for key, item in items.items()]
                return {"$": "counter" if isinstance(value, Counter) else "dict", "value": pairs}
            return items
        if isinstance(value, list | tuple | deque):
            parts = [self.encode(item, f"{prefix}{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$": "deque", "value": parts, "maxlen": value.maxlen}
            return parts if isinstance(value, list) else {"$": "tuple", "value": parts}
        if not callable(value):
            self.left_out.append(name)
        return _LEFT_OUT

    def _tensor(self, tensor: Tensor, name: str) -> dict[str, Any]:
        if is_sharded(tensor):
            return self._shard(tensor, name)
        if not self._keeps_whole:
            return _LEFT_OUT
        if tensor.is_sparse:
            return {"$": "sparse", "value": self.encode([tensor._indices(), tensor._values(), [*tensor.shape]], name)}
        if tensor.is_complex():
            return {"$": "complex", "value": self._tensor(torch.view_as_real(tensor.resolve_conj()), name)}
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in self._views:  # tied weights are stored once
            while name in self.tensors:
                name += "'"
            stored = tensor.to("cpu", copy=self._copies).contiguous()
            storage = stored.untyped_storage().data_ptr()
            self.tensors[name] = stored.clone() if storage in self._storages else stored
            self._storages.add(self.tensors[name].untyped_storage().data_ptr())
            self._views[view] = (name, tensor)  # holding the tensor keeps its address from being reused
        return {"$": "tensor", "value": self._views[view][0]}

    def _shard(self, tensor: Tensor, name: str) -> dict[str, Any]:
        storage = local(tensor).untyped_storage()  # not its address, which is the same for all that are empty
        if (view := (id(storage),)) not in self._views:
            self.sharded[name] = tensor.to("cpu", copy=True)
            self._views[view] = (name, storage)
        return {"$": "tensor", "value": self._views[view][0]}


def decode(value: Any, tensors: Mapping[str, Any]) -> Any:
    """The inverse of `encode`. What was left out is absent from its dict, so the present value stays."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, tensors) for key, item in value.items() if not _has_gaps(item)}
    inner = decode(value.get("value"), tensors)
    match value["$"]:
        case "tensor":
            return tensors[inner]
        case "float":
            return float(inner)
        case "array":
            return inner.numpy().copy()
        case "sparse":
            return torch.sparse_coo_tensor(*inner, check_invariants=True)
        case "complex":
            return torch.view_as_complex(inner)
        case "tuple":
            return tuple(inner)
        case "deque":
            return deque(inner, value["maxlen"])
        case "dict":
            return dict(inner)
        case "counter":
            return Counter(dict(inner))
    return None


def _has_gaps(value: Any) -> bool:
    return value == _LEFT_OUT or (isinstance(value, list) and _LEFT_OUT in value)
