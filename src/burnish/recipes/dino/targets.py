"""One head's targets for a step, balanced over all its micro-batches, all ranks, and a queue of earlier outputs."""

import torch
from torch import Tensor, nn

from burnish.hardware import Machine, gather_rows
from burnish.losses import sinkhorn_bias
from burnish.models.vit.heads import PrototypeHead


class Targets(nn.Module):
    queue: Tensor

    def __init__(self, queue: Tensor, machine: Machine) -> None:
        """`queue` holds the teacher's unit vectors, which are scored afresh against the prototypes of each step."""
        super().__init__()
        self.register_buffer("queue", queue)
        self._own_rows = slice(machine.rank, None, machine.world_size)
        self._vectors: dict[int, Tensor] = {}
        self._own = queue[:0]

    def balance(self, vectors: dict[int, Tensor], own: Tensor, head: PrototypeHead, temperature: float) -> None:
        """`vectors` holds the teacher's outputs by the start of their micro-batch, and `own` those that count."""
        self._vectors, self._own = vectors, own
        self._logits = lambda rows: head.scores(rows) / temperature
        self._bias = sinkhorn_bias(torch.cat([own, self.queue[self._own_rows]]), self._logits)

    @torch.no_grad()
    def forward(self, start: int) -> Tensor:
        """That micro-batch's targets, (rows, prototypes)."""
        return (self._logits(self._vectors[start]) + self._bias).softmax(-1)

    def advance(self) -> None:
        """Put the step's vectors into the queue, in place of the oldest."""
        if len(self.queue):
            newest = gather_rows(self._own)
            self.queue.copy_(torch.cat([self.queue, newest])[-len(self.queue) :])
