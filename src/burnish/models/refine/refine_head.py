"""The refine head: head(e) = e + sum over atoms a of mix(e)_a Q_a (P_a^T e), plus shift(e).

This file ships in releases, and needs only torch.
"""

import torch
from torch import Tensor, nn


class RefineHead(nn.Module):
    """It starts as exactly the identity. P is random, since with both P and Q at zero neither would ever learn."""

    def __init__(self, width: int, atoms: int, rank: int, hidden: int) -> None:
        super().__init__()
        self.P = nn.Parameter(torch.randn(atoms, width, rank) / width**0.5)
        self.Q = nn.Parameter(torch.zeros(atoms, width, rank))
        self.mix = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, atoms))
        self.shift = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        for tensor in self.shift[2].parameters():
            nn.init.zeros_(tensor)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "RefineHead":
        """The head whose `state_dict()` this is, in fp32."""
        atoms, width, rank = tensors["P"].shape
        with torch.device("meta"):
            head = cls(width, atoms, rank, len(tensors["mix.0.weight"]))
        head.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
        return head.eval()

    def forward(self, embeddings: Tensor) -> Tensor:
        """(samples, width) to the same."""
        along_atoms = torch.einsum("bd,adr->bar", embeddings, self.P) * self.mix(embeddings)[:, :, None]
        return embeddings + torch.einsum("bar,adr->bd", along_atoms, self.Q) + self.shift(embeddings)
