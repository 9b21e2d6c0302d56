"""What became of every file, sheet, column and row that was given: used as what, or left out why."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from burnish.readers.inventory import Inventory, Parts
from burnish.readers.names import counted, is_image_name, quoted

RECORDS = "All records"

_SHOWN_PLACES = 8
_SHOWN_NAMES = 4


class Use(NamedTuple):
    is_used: bool
    text: str
    """As what, or why not."""
    cure: str = ""
    """How to have it used. Only what looks like annotation has one."""


def used(role: str) -> Use:
    return Use(True, role)


def left_out(why: str, cure: str = "") -> Use:
    return Use(False, why, cure)


class Entry(NamedTuple):
    place: str
    unit: str
    """A file, sheet, member, column, row or record."""
    number: int
    use: Use
    names: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        names = f" ({quoted(self.names, _SHOWN_NAMES)})" if self.names else ""
        return counted(self.number, self.unit) + names

    def __str__(self) -> str:
        return f"{self.subject}: {self.use.text}"

    def as_json(self) -> dict[str, Any]:
        about = {"place": self.place, "unit": self.unit, "count": self.number, "names": list(self.names)}
        return (
            about
            | {"used": self.use.is_used, "as" if self.use.is_used else "why": self.use.text}
            | ({"cure": self.use.cure} if self.use.cure else {})
        )


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    inventories: list[Inventory] = field(default_factory=list)
    """Their files become entries in `close`, when it is known which images are still in use."""
    uses: dict[str, Use] = field(default_factory=dict)
    """By absolute path."""

    def add(self, place: str, unit: str, number: int, use: Use, names: Iterable[str] = ()) -> None:
        if number:
            self.entries.append(Entry(place, unit, number, use, tuple(names)))

    def add_named(self, place: str, unit: str, uses: dict[str, Use]) -> None:
        groups: dict[Use, list[str]] = {}
        for name, use in uses.items():
            groups.setdefault(use, []).append(name)
        for use, names in groups.items():
            self.add(place, unit, len(names), use, names)

    def mark(self, path: str | os.PathLike[str], use: Use) -> None:
        self.uses[os.path.abspath(path)] = use

    def extend(self, other: "Ledger") -> None:
        self.entries += other.entries
        self.inventories += [each for each in other.inventories if each not in self.inventories]
        self.uses = other.uses | self.uses | {path: use for path, use in other.uses.items() if use.is_used}

    def close(self, images: Collection[str], masks: Collection[str], read: Collection[str]) -> None:
        """Enter every file. `images` and `masks` are those of the final records, and `read` those of any record."""
        uses = dict.fromkeys(read, left_out("their records are left out")) | self.uses
        uses |= dict.fromkeys(masks, used("masks")) | dict.fromkeys(images, used("images"))
        tables, self.entries = self.entries, []
        for inventory in self.inventories:
            groups: dict[Use, list[Parts]] = {}
            for parts in inventory.files:
                groups.setdefault(uses.get(inventory.path(parts)) or _unclaimed(parts[-1]), []).append(parts)
            for use, files in sorted(groups.items(), key=lambda group: not group[0].is_used):
                self.add(inventory.name, "file", len(files), use, _patterns(files))
            for why, skipped in inventory.skipped.items():
                self.add(inventory.name, "file", sum(skipped.values()), left_out(why), skipped)
        self.entries += tables
        self.inventories, self.uses = [], {}

    def warnings(self) -> list[str]:
        """One for each thing that looks like annotation, and is not used."""
        first: dict[tuple[Use, tuple[str, ...]], Entry] = {}
        for entry in self.entries:
            if entry.use.cure:  # The parts of a table have the same columns, and one warning does for all.
                first.setdefault((entry.use, entry.names), entry)
        return [f"Not used in {each.place}: {each}. {each.use.cure}" for each in first.values()]

    def lines(self) -> list[str]:
        places: dict[str, list[Entry]] = {}
        for entry in self.entries:
            places.setdefault(entry.place, []).append(entry)
        shown = [place for at, place in enumerate(places) if at < _SHOWN_PLACES or place == RECORDS]
        lines = ["Ledger:"]
        for place in shown:
            lines.append(f"  {place}: {', '.join(counted(n, unit) for unit, n in _totals(places[place]).items())}")
            lines += [f"    {'used    ' if entry.use.is_used else 'left out'}  {entry}" for entry in places[place]]
        if more := len(places) - len(shown):
            lines.append(f"  and {counted(more, 'more file')}; `burnish check --json` lists them all")
        return lines

    def summary(self) -> str:
        in_use = _totals(entry for entry in self.entries if entry.use.is_used)
        shares = [f"{in_use[unit]:,} of {counted(total, unit)}" for unit, total in _totals(self.entries).items()]
        is_all = all(entry.use.is_used for entry in self.entries)
        return f"Used: {', '.join(shares)}.{'' if is_all else ' `burnish check` says what is left out, and why.'}"


def _totals(entries: Iterable[Entry]) -> Counter[str]:
    totals = Counter[str]()
    for entry in entries:
        totals[entry.unit] += entry.number
    return totals


def _unclaimed(name: str) -> Use:
    if name.endswith((".sqlite", ".db")):
        return left_out("databases, which only queries are run against")
    return left_out("images that nothing names" if is_image_name(name) else "not a kind of file that burnish reads")


def _patterns(files: list[Parts]) -> list[str]:
    """A few files by name, and many by their folders."""
    if len(files) <= _SHOWN_NAMES and not is_image_name(files[0][-1]):
        return ["/".join(parts) for parts in files]
    kinds = dict.fromkeys((parts[:-1], os.path.splitext(parts[-1])[1]) for parts in files)
    if len(kinds) <= _SHOWN_NAMES:
        return ["/".join((*folder, f"*{suffix}")) for folder, suffix in kinds]
    return list(dict.fromkeys(f"{folder[0]}/" if folder else f"*{suffix}" for folder, suffix in kinds))
