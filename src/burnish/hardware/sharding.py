"""FSDP2, and tensors of which each rank holds some rows."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it takes a second to import, and only sharding needs it
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, without a gradient. They share the tensor's memory."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


@torch.no_grad()
def fill(target: Tensor, whole: Any) -> Tensor:
    """Copy into `target` those rows of `whole` that it holds. No others are read, so `whole` may lie in a file."""
    rows, start = local(target), 0
    if is_sharded(target):
        mesh = target.device_mesh  # type: ignore[attr-defined]
        start = mesh.get_coordinate()[-1] * -(-len(target) // mesh.shape[-1])
    if rows.numel():
        rows.copy_(whole[start : start + len(rows)] if rows.ndim else whole)
    return target


def shard(units: Iterable[nn.Module], device: torch.device, shards: int, *, stay_whole: bool = False) -> None:
    """Each unit's weights are gathered for its forward pass and again for its backward, unless they `stay_whole`.

    Every `shards` neighbouring ranks hold one copy between them. Weights on the meta device get uninitialised memory.
    """
    from torch.distributed.fsdp import fully_shard

    mesh = _mesh(device.type, torch.distributed.get_world_size(), shards)
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=not stay_whole)
        if any(param.is_meta for param in unit.parameters()):
            unit._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)


def forget(modules: Iterable[nn.Module]) -> None:
    """torch keeps a list of the modules that it has sharded, and would refuse to shard one of them again."""
    from torch.distributed._composable_state import _module_state_mapping

    for module in modules:
        _module_state_mapping.pop(module, None)


@cache
def _mesh(kind: str, ranks: int, shards: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    if shards == ranks:
        return init_device_mesh(kind, (ranks,))
    return init_device_mesh(kind, (ranks // shards, shards), mesh_dim_names=("replicate", "shard"))
