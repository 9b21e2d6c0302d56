"""The images that a playground searches, and their vectors."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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

    def __init__(self, entries: Sequence[Entry], vectors: np.ndarray) -> None:
        self._entries, self._vectors = entries, _unit(vectors)
        self._multiplying = threading.Lock()  # one product takes every core, and several at once only hinder each other

    def nearest(self, query: np.ndarray, top: int) -> list[tuple[Entry, float]]:
        """Best first, each with its cosine."""
        with self._multiplying:
            cosines = self._vectors @ _unit(query)  # NumPy does this product up to twice as fast as torch on a CPU
        best = np.argpartition(-cosines, min(top, len(cosines)) - 1)[:top].tolist()
        return [(self._entries[row], float(cosines[row])) for row in sorted(best, key=lambda row: (-cosines[row], row))]


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float32))
    return vectors / np.maximum(lengths, 1e-12)[..., None]
