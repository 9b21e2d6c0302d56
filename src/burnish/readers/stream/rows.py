"""A stream's training rows by number. Memory holds a line for each part, and the few parts that are open."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from burnish import files
from burnish.errors import BurnishError
from burnish.readers.images import ImageBytes, UnreadableImage
from burnish.readers.record import BadRow
from burnish.readers.rows import BadCell
from burnish.readers.stream.files import Item, StreamFile
from burnish.readers.survey import look_of

BAD = 0
_FORMAT = 1
_PROBLEMS_KEPT = 20
_BYTES_A_ROW = 256


@dataclass
class StreamIndex:
    """What one pass over a file has found: some bytes for each row, kept in the cache so that it is made only once."""

    keys: np.ndarray
    """For each row, a number that like examples share, or `BAD`."""
    places: np.ndarray
    """The offset and the size of each row's image."""
    digest: str
    problems: list[BadRow]
    """The first few."""


def short_key(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest(), "little") or 1


def index_of(file: StreamFile) -> StreamIndex:
    status = file.path.stat()
    columns = {name: value for name, value in file.settings if name.endswith("_column")}
    identity = json.dumps([_FORMAT, str(file.path), status.st_size, status.st_mtime_ns, columns])
    path = files.cache_root() / "checks" / "streams" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npz"
    with suppress(OSError, ValueError, LookupError, EOFError, BadZipFile), np.load(path) as stored:
        digest, problems = json.loads(str(stored["about"]))
        return StreamIndex(stored["keys"], stored["places"], digest, [BadRow(*problem) for problem in problems])
    index = _scanned(file)
    with suppress(BurnishError), files.staged_file(path) as aside, aside.open("wb") as output:
        about = json.dumps([index.digest, index.problems])
        np.savez_compressed(output, keys=index.keys, places=index.places, about=about)
    return index


def _scanned(file: StreamFile) -> StreamIndex:
    digest, problems, keys, places = hashlib.sha256(), list[BadRow](), array("Q"), array("q")
    for line, item, offset in file.scan():
        try:
            key, content = _key_and_content(item)
            keys.append(short_key(key))
            digest.update(content.encode(errors="surrogatepass"))
        except BadCell as problem:
            keys.append(BAD)
            problems += [BadRow(str(file.path), line, str(problem))][: _PROBLEMS_KEPT - len(problems)]
        if offset and isinstance(item, ImageBytes):
            places.extend((offset, len(item.content)))
    return StreamIndex(
        np.array(keys, np.uint64), np.array(places, np.int64).reshape(-1, 2), digest.hexdigest(), problems
    )


def _key_and_content(item: Item | BadCell) -> tuple[str, str]:
    """The key is the one by which the data check keeps training and validation apart."""
    if isinstance(item, BadCell):
        raise item
    if isinstance(item, list):
        key = (item[0].input or str(item[0].extra["input_ids"])).strip()
        return key, repr([key, *(record.target or record.extra["labels"] for record in item)])
    try:
        look, _ = look_of(item)
    except UnreadableImage as error:
        raise BadCell(f"the image {Path(str(item)).name} {error.problem}. Replace or remove it.") from error
    return look, look


class Part(NamedTuple):
    file: StreamFile
    number: int
    rows: int
    """Those to train on."""
    left_out: np.ndarray
    """The others, which are bad or held out, in rising order."""
    stored_bytes: int

    @property
    def bytes(self) -> int:
        return self.stored_bytes + _BYTES_A_ROW * (self.rows + len(self.left_out))


class Stream:
    def __init__(self, parts: list[Part], open_bytes: int) -> None:
        """`open_bytes` is how much is shuffled together, and so what each loader holds. One part may be more."""
        self.open_bytes = open_bytes
        self.parts = [part for part in parts if part.rows]
        self._starts = [0, *accumulate(part.rows for part in self.parts)]
        self._open: dict[int, Callable[[int], Item]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """An `Item`."""
        at = bisect_right(self._starts, index) - 1
        part, row = self.parts[at], index - self._starts[at]
        skipped_before = np.searchsorted(part.left_out - np.arange(len(part.left_out)), row, "right")
        return self._opened(at)(int(row + skipped_before))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": {}}

    def _opened(self, at: int) -> Callable[[int], Item]:
        if at not in self._open:
            part = self.parts[at]
            # The oldest go first, and they belong to rows that have been shuffled and used.
            while self._open and part.bytes + sum(self.parts[other].bytes for other in self._open) > self.open_bytes:
                del self._open[next(iter(self._open))]
            self._open[at] = part.file.open(part.number, lambda: index_of(part.file).places)
        return self._open[at]
