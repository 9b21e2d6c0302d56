"""What the check found, for people and for programs."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from burnish.readers.names import counted
from burnish.readers.record import TEXTS, BadRow, Kind, Record

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}

KIND_NAMES = {
    "captions": "images with captions",
    "questions": "images with questions and answers",
    "images": "images",
    "masks": "images with masks",
    "pairs": "pairs of texts",
}
_SHOWN_ROWS = 20
_SHOWN_SOURCES = 6
_SHOWN_CLASSES = 12


@dataclass
class DataReport:
    kind: Kind
    sources: list[str] = field(default_factory=list)
    """What was read, and as what."""
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each split's counts, image sizes, text lengths and classes."""
    skipped: list[BadRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why `train` would refuse this data. Empty if it would not."""

    def lines(self) -> list[str]:
        lines = [f"Data: {KIND_NAMES[self.kind]}"]
        lines += [f"  {source}" for source in self.sources[:_SHOWN_SOURCES]]
        if len(self.sources) > _SHOWN_SOURCES:
            lines.append(f"  and {counted(len(self.sources) - _SHOWN_SOURCES, 'more file')}")
        for name, split in self.splits.items():
            lines += _split_lines(SPLIT_NAMES[name].capitalize(), split)
        lines += self.notes
        if self.skipped:
            lines.append(f"Skipped {counted(len(self.skipped), 'bad row')}:")
            lines += [f"  {row}" for row in self.skipped[:_SHOWN_ROWS]]
            if len(self.skipped) > _SHOWN_ROWS:
                lines.append(f"  and {len(self.skipped) - _SHOWN_ROWS:,} more; `burnish check --json` lists them all")
        return lines + [f"Warning: {text}" for text in self.warnings] + [f"Refused: {text}" for text in self.refusals]

    def as_json(self) -> dict[str, Any]:
        return {"format": 1, "ok": not self.refusals, **vars(self), "skipped": [row._asdict() for row in self.skipped]}

    def __str__(self) -> str:
        return "\n".join(self.lines())


def describe(kind: Kind, records: list[Record], examples: int, sizes: dict[str, tuple[int, int]]) -> dict[str, Any]:
    split: dict[str, Any] = {"rows": len(records), "inputs" if kind == "pairs" else "images": examples}
    if not records:
        return split
    if images := {record.image for record in records if record.image}:
        split["width"], split["height"] = (_spread([sizes[image][axis] for image in images]) for axis in (0, 1))
    if kind == "pairs" and records[0].input is None:
        split["tokens"] = {name: _spread([len(r.extra[name]) for r in records]) for name in ("input_ids", "labels")}
    elif TEXTS[kind]:
        split["characters"] = {role: _spread(list(map(len, map(attrgetter(role), records)))) for role in TEXTS[kind]}
    if classes := Counter(filter(None, map(attrgetter("label"), records))):
        split["classes"] = dict(sorted(classes.items(), key=lambda item: (-item[1], item[0])))
    return split


def _spread(values: list[int]) -> dict[str, int]:
    values.sort()
    return {"min": values[0], "median": values[len(values) // 2], "max": values[-1]}


def _range(spread: dict[str, int]) -> str:
    if spread["min"] == spread["max"]:
        return f"{spread['min']:,}"
    return f"{spread['min']:,} to {spread['max']:,} (median {spread['median']:,})"


def _split_lines(title: str, split: dict[str, Any]) -> list[str]:
    unit = "input" if "inputs" in split else "image"
    lines = [f"{title}: {counted(split['rows'], 'row')}, {counted(split[unit + 's'], 'distinct ' + unit)}"]
    if "width" in split:
        lines.append(f"  size: {_range(split['width'])} wide, {_range(split['height'])} high")
    for measure in ("characters", "tokens"):
        lines += [f"  {role}: {_range(spread)} {measure}" for role, spread in split.get(measure, {}).items()]
    if classes := [f"{name} {count:,}" for name, count in split.get("classes", {}).items()]:
        shown = classes if len(classes) <= _SHOWN_CLASSES else [*classes[:3], "...", *classes[-3:]]
        lines.append(f"  {counted(len(classes), 'class')}: {', '.join(shown)}")
    return lines
