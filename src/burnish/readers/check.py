"""The data check: read, drop bad rows, keep validation apart from training, and report."""

import hashlib
import os
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers import findings
from burnish.readers.holdout import choose_held_out
from burnish.readers.layouts import collector_paused, read_dataset
from burnish.readers.names import counted, plain, quoted
from burnish.readers.record import TEXTS, BadRow, Dataset, Kind, Record, Split
from burnish.readers.report import SPLIT_NAMES, DataReport, describe
from burnish.readers.survey import ImageFacts, survey

if TYPE_CHECKING:
    from burnish.readers.stream import Stream

# More would add little certainty, and much time to every evaluation.
_MOST_HELD_OUT = 5000


@dataclass
class CheckedData:
    kind: Kind
    train: list[Record]
    val: list[Record]
    test: list[Record]
    rows: list[Record]
    """Every good row, in the order of the files."""
    digests: dict[str, str]
    """Each image's path, to a hash of its content."""
    sizes: dict[str, tuple[int, int]]
    """Each image's path, to its width and height."""
    fingerprint: dict[str, Any]
    """By content and not by path, so that a run resumes on data that has moved but not on data that has changed."""
    report: DataReport
    stream: "Stream | None" = None
    """With `data.stream`, all the training rows. `train` is then a sample of them."""

    @property
    def train_size(self) -> int:
        return len(self.train if self.stream is None else self.stream)


def check_data(settings: DataSettings, seed: int, *, split: bool = True) -> CheckedData:
    """Data that cannot be read raises InputError; data that is unfit comes back with refusals.

    With `split` false, as for evaluation, nothing is held out or kept apart. Data with one split, of any name, is all
    validation data. Data with several keeps its training split, and its test split or else its validation split.
    """
    source = stream = None
    if settings.stream and split:
        from burnish.readers.stream import StreamSource  # it needs numpy, which takes time to import

        source = StreamSource(settings)
    with collector_paused():
        report, read = _read(settings, split, source.sample() if source else read_dataset(settings.path, settings))
        facts, problems = survey(r.image for part in read.values() for r in part.records if r.image)
        splits = {name: _good_rows(report, settings, name, part, problems) for name, part in read.items()}
        rows = [record for records in splits.values() for record in records]
        keys = {name: _keys(records, facts) for name, records in splits.items()}
        for name, records in splits.items():
            findings.find_duplicates(report, name, records, keys[name])
        if split:
            _separate(report, settings, splits, keys, "test")
            if "val" not in splits:
                _hold_out(report, settings, seed, splits, keys)
            _separate(report, settings, splits, keys, "val")

        sizes = {path: (image.width, image.height) for path, image in facts.items()}
        digests = {path: image.digest for path, image in facts.items()}
        fingerprint: dict[str, Any] = {}
        for name in filter(splits.__contains__, SPLIT_NAMES):
            report.splits[name] = describe(report.kind, splits[name], len(set(keys[name])), sizes)
            fingerprint |= {f"{name} rows": len(splits[name]), f"{name} content": _digest(splits[name], digests)}
        findings.find_class_trouble(report)
        findings.find_small_images(report, rows, sizes)
        findings.find_small_data(report)
    if source:  # whatever the rules above have kept in the sample stays in the stream too
        stream, of_stream = source.stream({*keys.get("val", ()), *keys.get("test", ())} - set(keys["train"]), report)
        fingerprint |= of_stream
    train, val, test = (splits.get(name, []) for name in SPLIT_NAMES)
    return CheckedData(report.kind, train, val, test, rows, digests, sizes, fingerprint, report, stream)


def _read(settings: DataSettings, split: bool, dataset: Dataset) -> tuple[DataReport, dict[str, Split]]:
    splits = dataset.splits
    if not splits:
        raise InputError(f"{settings.path} has no rows of data. Check the path.")
    first = next(iter(splits))
    report = DataReport(splits[first].kind, dataset.sources, warnings=dataset.warnings)
    if "test" in splits and first != "test" and not (split and settings.test) and _lacks_answers(splits, first):
        report.warnings.append(f"The test split of {settings.path} has no answers or labels, and is left out.")
        del splits["test"]
    origins = dict.fromkeys(SPLIT_NAMES, settings.path)
    if split:
        splits = {"train": splits.pop(first), **splits}
        classes = {record.label for record in splits["train"].records if record.label}
        for name, path in (("val", settings.val), ("test", settings.test)):
            if path:
                given = read_dataset(path, settings, classes=classes)
                report.sources += given.sources
                report.warnings += [warning for warning in given.warnings if warning not in report.warnings]
                parts = [given.splits[name]] if name in given.splits else list(given.splits.values())
                splits[name], origins[name] = _joined(parts or [Split(report.kind)]), path
    for name, part in splits.items():
        if part.kind != report.kind:
            raise InputError(
                f"The {SPLIT_NAMES[name]} data in {origins[name]} holds {part.kind}, and the rest holds {report.kind}. "
                "Give them the same columns."
            )
    if not split and len(splits) == 1:
        return report, {"val": splits[first]}
    if not split and "test" in splits:
        splits.pop("val", None)
    return report, {name: splits[name] for name in SPLIT_NAMES if name in splits}


def _joined(parts: list[Split]) -> Split:
    return Split(parts[0].kind, [r for part in parts for r in part.records], [r for p in parts for r in p.bad_rows])


def _lacks_answers(splits: dict[str, Split], other: str) -> bool:
    role = (TEXTS[splits[other].kind] or ("label",))[-1]
    has = {name: any(map(attrgetter(role), splits[name].records)) for name in (other, "test")}
    return has[other] and bool(splits["test"].records) and not has["test"]


def _good_rows(
    report: DataReport, settings: DataSettings, name: str, split: Split, problems: dict[str, str]
) -> list[Record]:
    good, bad = [], list(split.bad_rows)
    roles = TEXTS[split.kind]
    for record in split.records:
        problem = None
        if record.image in problems:
            subject = "the file" if record.file == record.name else f"the image {record.name}"
            problem = f"{subject} {problems[record.image]}. Replace or remove it."
        elif record.input is not None or split.kind != "pairs":  # Rows of token ids have no text.
            for role in roles:
                text = getattr(record, role)
                if not text or text.isspace():
                    problem = f'"{role}" is empty. Fill it in or delete the row.'
                    if record.file == record.name:
                        problem = "the image has no caption. Add a .txt file of the same name."
                    elif not record.line and (mark := record.name or record.input or record.target):
                        problem = (
                            f"in the row of {quoted([os.path.basename(mark) if record.name else mark])}, {problem}"
                        )
                    break
        if problem:
            bad.append(BadRow(record.file, record.line, problem))
        else:
            good.append(record)
    bad.sort(key=lambda row: row[:2])
    report.skipped += bad
    total = len(good) + len(bad)
    if bad and (settings.strict or len(bad) > settings.max_bad_share * total):
        rule = (
            "--strict allows none" if settings.strict else f"--data.max_bad_share allows {settings.max_bad_share:.0%}"
        )
        report.refusals.append(f"{len(bad):,} of the {total:,} {SPLIT_NAMES[name]} rows are bad, and {rule}. {bad[0]}")
    return good


def _keys(records: list[Record], facts: dict[str, ImageFacts]) -> list[str]:
    """What makes two rows the same example: the picture, or the input without the spaces around it."""
    return [
        facts[record.image].look if record.image else (record.input or str(record.extra["input_ids"])).strip()
        for record in records
    ]


def _groups(column: str, records: list[Record], keys: list[str]) -> list[str]:
    names = dict.fromkeys(name for record in records[:1000] for name in record.extra)
    name = next((name for name in names if plain(name) == plain(column)), None)
    if name is None and records and not (column == "label" and records[0].label):
        raise InputError(
            f'{records[0].file} has no column "{column}", which data.group_column or data.twin_column names. '
            f"Its other columns are: {quoted(names) or 'none'}."
        )
    values = (record.extra.get(name) if name else record.label for record in records)
    return [key if value in (None, "") else str(value).strip() for value, key in zip(values, keys)]


def _hold_out(
    report: DataReport, settings: DataSettings, seed: int, splits: dict[str, list[Record]], keys: dict[str, list[str]]
) -> None:
    records, groups, share = splits["train"], keys["train"], settings.val_share
    if share == DataSettings.model_fields["val_share"].default:
        share = min(share, _MOST_HELD_OUT / max(1, len(set(groups))))
    labels = [record.label for record in records] if report.kind == "images" else None
    unit = "input" if report.kind == "pairs" else "image"
    if column := settings.group_column or settings.twin_column:
        groups, labels, unit = _groups(column, records, groups), None, f'"{column}" value'
    else:
        findings.suggest_groups(report, records)
    held = choose_held_out(groups, labels, share, seed)
    is_held = [group in held for group in groups]
    is_kept = [not each for each in is_held]
    splits["train"], splits["val"] = list(compress(records, is_kept)), list(compress(records, is_held))
    keys["train"], keys["val"] = list(compress(keys["train"], is_kept)), list(compress(keys["train"], is_held))
    if held:
        report.notes.append(f"No validation data was given, so {counted(len(held), unit)} went to it (seed {seed}).")


def _separate(
    report: DataReport, settings: DataSettings, splits: dict[str, list[Record]], keys: dict[str, list[str]], name: str
) -> None:
    """Take out of training every example that the split `name` has too."""
    if name not in splits:
        return
    title, unit = SPLIT_NAMES[name], "input" if report.kind == "pairs" else "image"
    held = dict(zip(keys[name], splits[name]))
    if name == "val" and (twice := held.keys() & set(keys.get("test", ()))):
        report.warnings.append(
            f"The validation and the test data share {counted(len(twice), unit)}, which flatters the test figures."
        )
    is_kept = [key not in held for key in keys["train"]]
    if not all(is_kept):
        at = is_kept.index(False)
        found = (
            f"The same {unit} is in both the training and the {title} data for {counted(is_kept.count(False), 'row')}, "
            f"such as {splits['train'][at].where} and {held[keys['train'][at]].where}."
        )
        if name == "val" and not any(is_kept):  # People overfit on purpose, to try a tool or a model.
            report.warnings.append(
                "Every training example is in the validation data too. The run can show that the model memorises "
                "them, but its figures say NOTHING about new data. Leave out --val to hold some out."
            )
            return
        if settings.keep_overlap:
            report.warnings.append(f"{found} They are kept, which flatters the {title} figures.")
        else:
            report.warnings.append(f"{found} They are left out of training; --data.keep_overlap true keeps them.")
            splits["train"] = list(compress(splits["train"], is_kept))
            keys["train"] = list(compress(keys["train"], is_kept))
    if report.kind == "captions":
        findings.find_shared_captions(report, splits["train"], name, splits[name])
    if name == "val" and settings.group_column and splits["train"] and splits["val"]:
        groups = [set(_groups(settings.group_column, splits[side], keys[side])) for side in ("train", "val")]
        if shared := sorted(groups[0] & groups[1]):
            report.warnings.append(
                f'Training and validation share values of "{settings.group_column}": {quoted(shared)}.'
            )


def _digest(records: list[Record], digests: dict[str, str]) -> str:
    digest = hashlib.sha256()
    texts = attrgetter("caption", "question", "answer", "label", "input", "target")
    for start in range(0, len(records), 10_000):
        rows = [
            "\x1f".join(filter(None, (digests[record.image] if record.image else "", *texts(record))))
            or f"{record.extra['input_ids']}{record.extra['labels']}"
            for record in records[start : start + 10_000]
        ]
        digest.update("\x1e".join([*rows, ""]).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
