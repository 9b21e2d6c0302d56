"""Parallel text files, whose lines match: train.source and train.target, or train.en and train.de."""

import re
import shlex
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers.formats import open_text, without_compression
from burnish.readers.inventory import Parts
from burnish.readers.names import is_language, quoted
from burnish.readers.record import TwoReadings
from burnish.readers.table import Row, Table

_SIDES = {
    **dict.fromkeys(("source", "sources", "src", "input", "inputs", "in", "article", "complex", "from"), "input"),
    **dict.fromkeys(("question", "questions", "document", "documents"), "input"),
    **dict.fromkeys(("target", "targets", "tgt", "trg", "dst", "output", "outputs", "out", "ref", "to"), "target"),
    **dict.fromkeys(("answer", "answers", "summary", "summaries", "title", "simple"), "target"),
}
# Any short ending may be a language's code. Elsewhere in a name, only the well-known ones are.
_CODE = re.compile(r"[a-z]{2,3}([-_][a-z]{2,4})?")
_NO_LANGUAGE = re.compile(r"txt|csv|tsv|md|py|sh|js|db|sql|xml|yml|ids|idx|bin|log|zip|tar|tgz|pdf|npy|npz|pt|pkl|cfg")


def find_parallel(files: list[Parts]) -> list[dict[str, Parts]]:
    """Groups of files whose names differ only in the side that they hold."""
    groups: dict[tuple[str, ...], dict[str, Parts]] = {}
    for parts in files:
        name = without_compression(parts[-1]).lower()
        before, _, ending = name.removesuffix(".txt").rpartition(".")
        if before and (ending in _SIDES or (_CODE.fullmatch(ending) and not _NO_LANGUAGE.fullmatch(ending))):
            groups.setdefault((*parts[:-1], before), {})[ending] = parts
        elif name.endswith(".txt") or "." not in name:
            pieces = re.split(r"[-_. ]", name.removesuffix(".txt"))
            if side := next((each for each in reversed(pieces) if each in _SIDES or is_language(each)), None):
                pieces.remove(side)
                groups.setdefault((*parts[:-1], "", *pieces), {})[side] = parts
    return [group for group in groups.values() if len(group) > 1 and any(map(_is_side, group))]


def _is_side(name: str) -> bool:
    return name in _SIDES or is_language(re.split("[-_]", name)[0])


def sides(root: Path, group: dict[str, Parts], settings: DataSettings) -> tuple[str, str]:
    """Those of the input and of the target."""
    found = {role: [side for side in group if _SIDES.get(side) == role] for role in ("input", "target")}
    chosen = {role: [name] for role in found if (name := (getattr(settings, f"{role}_column") or "").lower()) in group}
    if chosen:
        found = {role: [side for side in group if [side] not in chosen.values()] for role in found} | chosen
    if any(len(each) != 1 for each in found.values()):
        first, second, *_ = map(shlex.quote, group)
        raise TwoReadings(
            f"{root}: any of {quoted('/'.join(parts) for parts in group.values())} could be the input. Say which, as "
            f"with --data.input_column {first} --data.target_column {second}."
        )
    return found["input"][0], found["target"][0]


def open_parallel(paths: dict[str, Path]) -> Table:
    """A table with a column for each of two files."""
    (one, first), (other, second) = ((side, open_text(path)) for side, path in paths.items())

    def rows() -> Iterator[Row]:
        for number, pair in enumerate(zip_longest(first.lines(), second.lines()), 1):
            texts = [item[1][:-1] if item else "" for item in pair]
            if not "".join(texts).strip():
                continue
            if None in pair:
                short, long = (first, second) if pair[0] is None else (second, first)
                raise InputError(
                    f"{long.path} has a line {number:,}, and {short.path} has not. Make their lines match."
                )
            yield number, {one: texts[0], other: texts[1]}

    return Table(str(first.path), f"lines that match those of {second.path}", rows(), first.warnings + second.warnings)
