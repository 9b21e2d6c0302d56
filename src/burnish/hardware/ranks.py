"""What all ranks do together. One process is the case of one rank, where each of these is the identity."""

from typing import Any

import torch
from torch import Tensor, distributed


def _world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor, without a gradient."""
    if _world_size() == 1:
        return tensor.detach()
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


def gather_rows(tensor: Tensor) -> Tensor:
    """Every rank's rows, in rank order. Each rank's rows get the gradient that all ranks send to them."""
    return tensor if _world_size() == 1 else _GatherRows.apply(tensor)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        rank = distributed.get_rank()
        own_count = torch.zeros(_world_size(), dtype=torch.long, device=rows.device)
        own_count[rank] = len(rows)
        counts = sum_over_ranks(own_count).tolist()
        context.start, context.count = sum(counts[:rank]), len(rows)
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return sum_over_ranks(gradients[0]).narrow(0, context.start, context.count)
