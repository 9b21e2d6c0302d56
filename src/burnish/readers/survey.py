"""Every image decoded once, to learn whether it is whole, how large it is, and what it shows."""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from PIL import Image

from burnish import console
from burnish.files import cache_root, sha256
from burnish.readers.images import Stored, UnreadableImage, decode_to_check
from burnish.readers.intensity import Bands

SKETCH_SIDE = 16
_FORMAT = 4
_SIDE = 32
_IMAGES_PER_JOB = 32
_MAX_THREADS = 8


class ImageFacts(NamedTuple):
    digest: str
    """Of the file's bytes."""
    look: str
    """Of the decoded pixels, which a copy with other metadata or in another lossless format shares."""
    width: int
    height: int
    sketch: bytes
    """The picture as a small grey square, by which its altered copies are sought."""
    is_deep: bool
    """It has more than 8 bits."""


def survey(paths: Iterable[str], reading: int = 2, bands: Bands = None) -> tuple[dict[str, ImageFacts], dict[str, str]]:
    """The facts of each good image, and the problem of each bad one. Files seen before are not opened again."""
    stamps = {path: _stamp(path) for path in paths}
    facts: dict[str, ImageFacts] = {}
    problems: dict[str, str] = {}
    if not stamps:
        return facts, problems
    with closing(_Memory(reading, bands)) as memory:
        facts = memory.recall(stamps)
        new = [path for path in stamps if path not in facts]
        jobs = [new[start : start + _IMAGES_PER_JOB] for start in range(0, len(new), _IMAGES_PER_JOB)]
        pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
        try:
            with console.progress("Checking images", len(new)) as advance:
                looked_at = pool.map(lambda job: [_look_at(path, reading, bands) for path in job], jobs)
                for job, results in zip(jobs, looked_at):
                    for path, result in zip(job, results):
                        if isinstance(result, str):
                            problems[path] = result
                        else:
                            facts[path] = result
                            memory.remember(path, stamps[path], result)
                    advance(len(job))
        finally:
            pool.shutdown(cancel_futures=True)
    return facts, problems


def image_digests(paths: Sequence[str]) -> list[str]:
    """A hash of each image's content, the same as the data check gives."""
    facts, problems = survey(paths)
    if problems:
        raise UnreadableImage(*next(iter(problems.items())))
    return [facts[path].digest for path in paths]


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def look_of(image: Stored, reading: int, bands: Bands) -> tuple[str, tuple[int, int]]:
    """`ImageFacts.look`, and the image's width and height."""
    picture, size = decode_to_check(image, _SIDE, reading, bands)
    return _look(picture, size), size


def _look(picture: Image.Image, size: tuple[int, int]) -> str:
    look = hashlib.sha256(repr(size).encode())
    if "intensity_range" in picture.info:  # each deep image is stretched by its own
        look.update(repr(picture.info["intensity_range"]).encode())
    look.update(picture.reduce(1 + min(picture.size) // 1024).tobytes())
    return look.hexdigest()[:32]


def _look_at(path: str, reading: int, bands: Bands) -> ImageFacts | str:
    try:
        picture, size = decode_to_check(path, _SIDE, reading, bands)
        sketch = picture.convert("L").resize((SKETCH_SIDE, SKETCH_SIDE), reducing_gap=4)
        is_deep = "intensity_range" in picture.info
        return ImageFacts(sha256(path)[:32], _look(picture, size), *size, sketch.tobytes(), is_deep)
    except UnreadableImage as error:
        return error.problem
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _key(path: str) -> bytes:
    return os.fsencode(os.path.abspath(path))


def _checksum(row: Sequence[object]) -> int:
    return zlib.crc32(repr(tuple(row)).encode())


class _Memory:
    """The facts of earlier checks. It only saves time, so a cache that cannot be used is no error."""

    def __init__(self, reading: int, bands: Bands) -> None:
        self.pending: list[tuple[object, ...]] = []
        self.path = cache_root() / "checks" / f"images-{'-'.join(map(str, (_FORMAT, reading, *(bands or ()))))}.sqlite"
        self.database = sqlite3.connect(":memory:")
        self.is_damaged = False
        with self._trying():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            stored = sqlite3.connect(self.path)
            self.database.close()
            self.database = stored
            columns = ", ".join(ImageFacts._fields)
            stored.execute(f"CREATE TABLE IF NOT EXISTS images (path PRIMARY KEY, stamp, {columns}, checksum)")

    @contextmanager
    def _trying(self) -> Iterator[None]:
        with suppress(OSError):
            try:
                yield
            except (sqlite3.Error, UnicodeDecodeError) as error:
                self.is_damaged |= not isinstance(error, sqlite3.OperationalError)  # which is a lock, or a full disk

    def recall(self, stamps: dict[str, str]) -> dict[str, ImageFacts]:
        facts = {}
        with self._trying(), self.database:
            self.database.execute("BEGIN")
            for path, stamp in stamps.items():
                key = (_key(path), stamp)
                row = self.database.execute("SELECT * FROM images WHERE path = ? AND stamp = ?", key).fetchone()
                if row and row[-1] == _checksum(row[:-1]):
                    facts[path] = ImageFacts(*row[2:-1])
        return facts

    def remember(self, path: str, stamp: str, facts: ImageFacts) -> None:
        row = (_key(path), stamp, *facts[:-1], int(facts.is_deep))  # as SQLite gives it back
        self.pending.append((*row, _checksum(row)))
        if len(self.pending) >= 10_000:
            self._write()

    def _write(self) -> None:
        with self._trying(), self.database:
            self.database.executemany("REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.pending)
        self.pending.clear()

    def close(self) -> None:
        self._write()
        self.database.close()
        if self.is_damaged:
            with suppress(OSError):
                self.path.unlink()
