"""Tensors between ranks. One process is the case of one rank, where each of these is the identity."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from burnish.distributed import divided, total, world

Item = TypeVar("Item")


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor, without a gradient."""
    if world().size == 1:
        return tensor.detach()
    summed = tensor.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(summed)
    return summed


def copy_from_first(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Give each tensor the first rank's values. They travel through `device`, one at a time."""
    for tensor in tensors if world().size > 1 else ():
        if tensor.numel() and not tensor.is_meta:
            moved = tensor.detach().to(device).contiguous()
            distributed.broadcast(moved.view(-1).view(torch.uint8), 0)  # not every type can be sent as itself
            if moved.data_ptr() != tensor.data_ptr() and 0 not in tensor.stride():
                tensor.detach().copy_(moved)


def rows_by_all(items: Sequence[Item], compute: Callable[[Sequence[Item]], Iterable[Tensor]]) -> Tensor:
    """A row for each item, on the CPU. `compute` yields batches of rows, and each rank gives it its share of them."""

    def joined(share: Sequence[Item]) -> Tensor:
        return torch.cat([batch.cpu() for batch in compute(share)])

    if world().size == 1:
        return joined(items)
    # As arrays, since a pickled row of a tensor carries the whole tensor.
    return torch.from_numpy(np.stack(divided(items, lambda share: list(joined(share).numpy()))))


def gather_rows(tensor: Tensor) -> Tensor:
    """Every rank's rows, in rank order. Each rank's rows get the gradient that all ranks send to them."""
    return tensor if world().size == 1 else _GatherRows.apply(tensor)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        rank = world().rank
        counts = total(*(len(rows) * (other == rank) for other in range(world().size)))
        context.start, context.count = sum(counts[:rank]), len(rows)
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return sum_over_ranks(gradients[0]).narrow(0, context.start, context.count)
