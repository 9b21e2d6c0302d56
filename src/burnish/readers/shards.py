"""WebDataset shards: tar files whose members share a key, such as 0001.jpg and 0001.txt."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.readers.images import Extracted, extract
from burnish.readers.names import is_hidden, is_image_name
from burnish.readers.record import MAX_ARCHIVE_MEMBERS, MAX_LINE_CHARACTERS, MAX_MEMBER_BYTES, unpacked_limit
from burnish.readers.table import Row, Table

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_TEXTS = {"txt": "caption", "text": "caption", "caption": "caption", "cls": "label"}


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile reads a long name or an extended header into memory before it shows the member.
        if not self.isreg() and self.size > MAX_LINE_CHARACTERS:
            raise tarfile.ReadError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc]


def open_shard(path: Path) -> Table:
    warnings: list[str] = []
    return Table(str(path), "WebDataset", _rows(path, warnings), warnings)


def _rows(path: Path, warnings: list[str]) -> Iterator[Row]:
    # `tar` stores a folder in no order, so a sample's members need not be neighbours.
    samples: dict[str, dict[str, Any]] = {}
    problems: dict[str, str] = {}
    for name, content, _ in members(path):
        folder, _, base = name.rpartition("/")
        key, _, ending = base.partition(".")
        key, ending = f"{folder}/{key}", ending.lower()
        if is_image_name(base):
            while "image" in samples.setdefault(key, {}):  # a.1.jpg and a.2.jpg
                key += "."
            samples[key]["image"] = Extracted(extract(content, base), f"{path}/{name}")
        elif ending in _TEXTS or ending == "json":
            sample = samples.setdefault(key, {})
            try:
                if len(content) > MAX_LINE_CHARACTERS:
                    raise ValueError(f"over the limit of {MAX_LINE_CHARACTERS:,} bytes")
                text = content.decode("utf-8-sig").strip()
                if ending in _TEXTS:
                    sample[_TEXTS[ending]] = text.replace("\r\n", "\n")
                elif isinstance(fields := json.loads(text), dict):
                    samples[key] = {name: value for name, value in fields.items() if name != "image"} | sample
            except (ValueError, RecursionError) as error:
                problems[key] = f"the member {name} cannot be read ({error}). Replace it."
    if not any("image" in sample for sample in samples.values()):
        raise InputError(f"{path} holds no images. If it is not a WebDataset shard, unpack it and give its folder.")
    if len({key.rpartition("/")[0] for key in samples}) > 1 and max(map(len, samples.values())) == 1:
        warnings.append(f"The folders inside {path} are not read as classes or splits. For that, unpack it.")
    for key in sorted(samples):
        alone = None if "image" in samples[key] else f"the sample {key.lstrip('/')} has no image. Add it."
        yield 0, problems.get(key) or alone or samples[key]


def members(path: Path) -> Iterator[tuple[str, bytes, int]]:
    """Regular, visible members, each with its content and where that starts. Links and devices are never followed."""
    limit = unpacked_limit(path.stat().st_size)
    count = total = 0
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                count, total = count + 1, total + member.size
                if count > MAX_ARCHIVE_MEMBERS:
                    raise InputError(f"{path} is over the limit of {MAX_ARCHIVE_MEMBERS:,} members. Split it.")
                if member.size > MAX_MEMBER_BYTES:
                    raise InputError(
                        f"{path}: {member.name} is over the limit of {MAX_MEMBER_BYTES:,} bytes. Remove it."
                    )
                if total > limit:
                    raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. Unpack it yourself.")
                parts = [part for part in member.name.split("/") if part not in ("", ".", "..")]
                if (
                    member.isreg()
                    and parts
                    and not any(map(is_hidden, parts))
                    and (file := archive.extractfile(member))
                ):
                    yield "/".join(parts), file.read(), member.offset_data
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is not a whole tar file ({str(error).splitlines()[0]}). Copy it again.") from error
