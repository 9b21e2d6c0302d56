"""A frozen model's outputs, computed once and shared between runs.

A cache is two append-only files: `rows.bin` (fp16) and `keys.bin` (16 bytes for each row). Rows reach the disk before
their keys, so whatever a kill leaves behind is either whole or unlisted, and is then written over.
"""

import hashlib
import json
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from burnish import distributed, signals
from burnish.console import progress
from burnish.errors import InputError
from burnish.files import cache_root, require_space, write_json, writing

_FORMAT = 1
_KEY_BYTES = 16
_SECONDS_BETWEEN_WRITES = 5
_MOST_BYTES_HELD = 64 << 20


def weights_digest(module: nn.Module) -> str:
    """Names a model by its content, so that a base model and its copy inside a release share a cache."""
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


class CachedRows:
    """Some rows of a cache, in the order in which they were asked for. It pickles without its data."""

    def __init__(self, path: Path, shape: tuple[int, ...], positions: np.ndarray) -> None:
        self.path, self.shape, self.positions = path, shape, positions
        self._mapped: mmap.mmap | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, indices: Any) -> Tensor:
        if self._mapped is None:
            with open(self.path, "rb") as file:
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        values = (int(self.positions.max()) + 1) * math.prod(self.shape)
        stored = np.frombuffer(self._mapped, np.float16, values).reshape(-1, *self.shape)
        rows = torch.from_numpy(stored.take(self.positions[indices], axis=0)).float()
        if hasattr(mmap, "MADV_DONTNEED"):  # the system keeps the pages; the process need not grow with the data
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return rows

    def subset(self, indices: Any) -> "CachedRows":
        return CachedRows(self.path, self.shape, self.positions[indices])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}


class FeatureCache:
    def __init__(self, name: str, identity: dict[str, Any], shape: Sequence[int]) -> None:
        """`identity` holds all that decides the values: the model, the preprocessing and the precision."""
        self.shape = tuple(shape)
        self._about = {"format": _FORMAT, "name": name, "shape": self.shape, "identity": identity}
        decisive = json.dumps([_FORMAT, self.shape, identity], sort_keys=True, default=str)
        self.folder = cache_root() / "features" / hashlib.sha256(decisive.encode()).hexdigest()[:20]
        self._rows, self._keys = self.folder / "rows.bin", self.folder / "keys.bin"
        self._row_bytes = 2 * math.prod(self.shape)

    def missing(self, keys: Sequence[str]) -> list[int]:
        """The position of each key that has no row yet; of repeated keys, the first."""
        seen = set(self._index())
        missing = []
        for position, key in enumerate(map(_packed, keys)):
            if key not in seen:
                seen.add(key)
                missing.append(position)
        return missing

    def rows(
        self, keys: Sequence[str], compute: Callable[[list[int]], Iterator[Tensor]], description: str
    ) -> CachedRows:
        """`compute` gets the positions in `keys` that are missing, and yields their rows in batches.

        Ranks divide the work. Where nodes do not share a cache, each node's ranks then divide what it still lacks.
        """

        def add(missing: list[int], share: slice) -> None:
            if own := missing[share]:
                cure = "Free some space, run `burnish cache --clear`, or point BURNISH_CACHE at another disk."
                require_space(self.folder, len(missing) * self._row_bytes, "the feature cache", cure)
                write_json(self.folder / "about.json", json.loads(json.dumps(self._about, default=str)))
                with signals.stop_at_once():
                    self._fill([_packed(keys[position]) for position in own], compute(own), description)

        world = distributed.world()
        for among, place in {world.size: world.rank, world.local_size: world.local_rank, 1: 0}.items():
            missing = self.missing(keys)
            if not any(distributed.largest(len(missing))):
                break
            distributed.together(partial(add, missing, slice(place, None, among)))
        index = self._index()
        return CachedRows(self._rows, self.shape, np.array([index[_packed(key)] for key in keys], dtype=np.int64))

    def _fill(self, keys: list[bytes], batches: Iterator[Tensor], description: str) -> None:
        held: list[Tensor] = []
        written, last_write = 0, time.monotonic()

        def write_held() -> None:
            nonlocal written, last_write
            with signals.held():
                rows = torch.cat(held)
                held.clear()
                self._append(keys[written : written + len(rows)], rows)
                written, last_write = written + len(rows), time.monotonic()

        with progress(description, len(keys)) as advance:
            try:
                for batch in batches:
                    held.append(batch.detach().to(torch.float16))
                    advance(len(batch))
                    is_due = time.monotonic() - last_write > _SECONDS_BETWEEN_WRITES
                    if is_due or len(held) * len(batch) * self._row_bytes > _MOST_BYTES_HELD:
                        write_held()
            finally:
                if held:
                    write_held()

    def _append(self, keys: list[bytes], rows: Tensor) -> None:
        if not rows.isfinite().all():
            raise InputError(
                f"{self._about['name']} gave values that are not finite in 16 bits. "
                "Check the model's weights, or try --train.precision fp32."
            )
        with writing(self._rows), FileLock(self.folder / "lock"):
            whole = self._whole_rows()
            _write_at(self._keys, whole * _KEY_BYTES, b"")
            _write_at(self._rows, whole * self._row_bytes, rows.cpu().numpy().tobytes())
            _write_at(self._keys, whole * _KEY_BYTES, b"".join(keys))

    def _whole_rows(self) -> int:
        if not (self._keys.exists() and self._rows.exists()):
            return 0
        return min(self._keys.stat().st_size // _KEY_BYTES, self._rows.stat().st_size // self._row_bytes)

    def _index(self) -> dict[bytes, int]:
        whole = self._whole_rows()
        keys = self._keys.read_bytes() if whole else b""
        # Where two processes wrote one key, the first row stands, so a run's values never change under it.
        return {keys[row * _KEY_BYTES : (row + 1) * _KEY_BYTES]: row for row in reversed(range(whole))}


def _packed(key: str) -> bytes:
    return hashlib.blake2b(key.encode("utf-8", "surrogatepass"), digest_size=_KEY_BYTES).digest()


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with open(path, "ab") as file:
        if file.tell() > offset:
            file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
