"""The images that a playground searches, and their vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.readers import CheckedData


@dataclass(frozen=True, slots=True)
class Entry:
    file: str
    name: str
    digest: str
    """Clients name an image by this, and never by a path."""
    text: str | None
    """Its first caption, or its label."""


class Gallery:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.files = {entry.digest: entry.file for entry in entries}

    @classmethod
    def of(cls, data: CheckedData) -> "Gallery":
        entries: dict[str, Entry] = {}
        for row in data.rows:
            if row.image and row.image not in entries:
                name, text = row.name or row.image, row.caption or row.label
                entries[row.image] = Entry(row.image, name, data.digests[row.image], text)
        return cls(list(entries.values()))


class Index:
    """Exact search: one pass over all the vectors. Any number of threads may search at once."""

    def __init__(self, entries: Sequence[Entry], vectors: Tensor) -> None:
        self._entries, self._vectors = entries, functional.normalize(vectors.float(), dim=1)

    def nearest(self, query: np.ndarray, top: int) -> list[tuple[Entry, float]]:
        """Best first, each with its cosine."""
        cosines = self._vectors @ functional.normalize(torch.from_numpy(query).float(), dim=0)
        best = cosines.topk(min(top, len(cosines)))
        found = sorted(zip(best.indices.tolist(), best.values.tolist()), key=lambda hit: (-hit[1], hit[0]))
        return [(self._entries[row], cosine) for row, cosine in found]
