"""What the check finds in data that could be read, and how it tells people and programs."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from burnish.readers.names import counted, plain, quoted
from burnish.readers.record import TEXTS, BadRow, Kind, Record

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}

KIND_NAMES = {
    "captions": "images with captions",
    "questions": "images with questions and answers",
    "images": "images",
    "pairs": "pairs of texts",
}
_SHOWN_ROWS = 20
_SHOWN_SOURCES = 6
_SHOWN_CLASSES = 12
MIN_TRAIN = 2
_FEW_TO_LEARN_FROM = 100
_FEW_TO_JUDGE_BY = 50
_IMBALANCE = 10
_SMALL_SIDE = 16
_GROUPS = {"patient", "slide", "subject", "study", "group", "video", "db"}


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


def find_duplicates(report: DataReport, name: str, records: list[Record], keys: list[str]) -> None:
    """Repeats are kept, since they may be meant: several people gave the same answer."""
    repeated = {key for key, count in Counter(keys).items() if count > 1}
    content = attrgetter("label", *TEXTS[report.kind])
    first: dict[tuple[str, object], Record] = {}
    files: dict[str, Record] = {}
    repeats, copies = [], {}
    for record, key in zip(records, keys):
        if key in repeated:
            tokens = str(record.extra.get("labels")) if report.kind == "pairs" and record.target is None else ""
            if (earlier := first.setdefault((key + tokens, content(record)), record)) is not record:
                repeats.append((record, earlier))
            elif (earlier := files.setdefault(key, record)).image != record.image:
                copies[record.image] = earlier
    if repeats:
        report.warnings.append(
            f"The {SPLIT_NAMES[name]} data has {counted(len(repeats), 'duplicate row')}, which burnish keeps. "
            f"For example, {repeats[0][0].where} repeats {_near(*repeats[0])}."
        )
    if copies:
        image, earlier = next(iter(copies.items()))
        other = "label" if report.kind == "images" else "text"
        report.warnings.append(
            f"The {SPLIT_NAMES[name]} data has {counted(len(copies), 'duplicate image')} with another name and "
            f"{other}. For example, {image} shows the same as {earlier.name}."
        )


def _near(record: Record, earlier: Record) -> str:
    return earlier.where.rpartition(", ")[2] if earlier.line and earlier.file == record.file else earlier.where


def find_shared_captions(report: DataReport, train: list[Record], name: str, held: list[Record]) -> None:
    """Two photos may well be described alike, so these rows stay. Questions and answers repeat by nature."""
    captions = {record.caption for record in train}
    if shared := [record for record in held if record.caption in captions]:
        report.warnings.append(
            f"The same caption is in both the training and the {SPLIT_NAMES[name]} data for "
            f"{counted(len(shared), 'row')}, such as {shared[0].where}. The images differ, so these rows are kept."
        )


def find_class_trouble(report: DataReport) -> None:
    trained = report.splits.get("train", {}).get("classes", {})
    for name, split in report.splits.items():
        classes, title = split.get("classes", {}), SPLIT_NAMES[name]
        if (classes or trained) and (unlabelled := split["rows"] - sum(classes.values())):
            report.warnings.append(f"The {title} data has {counted(unlabelled, 'row')} without a label.")
        if name != "train" and classes and trained:
            if missing := [label for label in trained if label not in classes]:
                report.warnings.append(f"Classes missing from the {title} data, and so not judged: {quoted(missing)}.")
            if unseen := [label for label in classes if label not in trained]:
                report.warnings.append(f"Classes in the {title} data but missing from training: {quoted(unseen)}.")
    if len(trained) == 1:
        report.warnings.append(f"The training data has one class, {quoted(trained)}, so accuracy will say nothing.")
    elif trained:
        (largest, most), *_, (smallest, least) = trained.items()
        if most >= _IMBALANCE * least:
            report.warnings.append(
                f'The classes are unbalanced: "{largest}" has {most:,} rows, "{smallest}" {least:,}.'
            )
        spellings = Counter(label.casefold() for label in trained)
        if alike := sorted((label for label in trained if spellings[label.casefold()] > 1), key=str.casefold):
            report.warnings.append(
                f"These labels differ only in case, and count as different classes: {quoted(alike)}."
            )


def find_small_images(report: DataReport, records: list[Record], sizes: dict[str, tuple[int, int]]) -> None:
    small = {image for image, size in sizes.items() if min(size) < _SMALL_SIDE}
    if small and (first := next((record for record in records if record.image in small), None)):
        report.warnings.append(
            f"A side is under {_SMALL_SIDE} pixels in {counted(len(small), 'image')}, such as {first.name}. "
            "Such images are enlarged, and show little."
        )


def suggest_groups(report: DataReport, records: list[Record]) -> None:
    names = [name for record in records[:1] for name in record.extra if plain(name).removesuffix("id") in _GROUPS]
    if names:
        report.warnings.append(
            f'Rows with the same "{names[0]}" may be on both sides of the hold-out, which flatters the figures. '
            f"--data.group_column {shlex.quote(names[0])} keeps them together."
        )


def find_small_data(report: DataReport) -> None:
    if report.refusals:  # Too few rows are then the effect, not the cause.
        return
    unit = "input" if report.kind == "pairs" else "image"
    for name, split in report.splits.items():
        count = split[f"{unit}s"]
        has = f"The {SPLIT_NAMES[name]} data has {counted(count, f'distinct {unit}')}"
        if name == "train" and split["rows"] < MIN_TRAIN:
            report.refusals.append(
                f"Training needs at least {MIN_TRAIN} examples and one more for validation, and is left with "
                f"{split['rows']}. Add more data."
            )
        elif not count:
            report.refusals.append(
                f"There is no {SPLIT_NAMES[name]} example. Add more data, or give some with --{name}."
            )
        elif name == "train" and count < _FEW_TO_LEARN_FROM:
            report.warnings.append(f"{has}, which is too small to learn much from.")
        elif name != "train" and count < _FEW_TO_JUDGE_BY:
            report.warnings.append(
                f"{has}, which is too small to judge by: one {unit} moves a score by {100 / count:.0f}%."
            )
