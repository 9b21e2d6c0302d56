"""Files such as Flickr_8k.devImages.txt, which name the images of a split, one a line."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from burnish.errors import InputError
from burnish.readers.ledger import left_out, used
from burnish.readers.names import counted, is_image_name, quoted, split_of_file
from burnish.readers.record import Dataset, Record, Split
from burnish.readers.table import TextFile


def is_split_list(path: Path, stems: Collection[str] | None = None) -> bool:
    """With the `stems` and names of the images at hand, a line may lack its extension."""
    if path.suffix.lower() != ".txt" or not split_of_file(path.name):
        return False
    try:
        first = [line for line in TextFile(path).start().split("\n") if line.strip()][:5]
    except InputError:
        return False
    are_names = bool(first) and all(is_image_name(line) and not re.search("[,;\t]", line) for line in first)
    if stems is None:
        return are_names
    if any(re.search(r"\.\w{3,4}\s+\S", line) or re.match(r"\d+\s+\S+/", line) for line in first):
        return False
    is_known = 2 * sum(_tidy(line).rpartition("/")[2] in stems for line in first) > len(first)
    return is_known or (are_names and not any(" " in line.strip() for line in first))


def _tidy(line: str) -> str:
    return line.strip().replace("\\", "/").removeprefix("./")


def divide(dataset: Dataset, splits: Mapping[str | None, str]) -> None:
    """Give rows that name no split that of their image. The rest stay training data."""
    if list(dataset.splits) != ["train"]:
        return
    whole = dataset.splits["train"]
    names = [splits.get(record.image, "train") for record in whole.records]
    if "train" in names:
        records, whole.records = whole.records, []
        for name, record in zip(names, records):
            dataset.split(name, whole.kind).records.append(record)


def _first_fold(dataset: Dataset, paths: list[Path]) -> list[Path]:
    """train1.txt and test1.txt, then train2.txt and test2.txt, are different divisions of the same images."""
    folds: dict[tuple[int, ...], list[Path]] = {}
    for path in paths:
        folds.setdefault(tuple(map(int, re.findall(r"\d+", f"{path.parent.name}/{path.name}"))), []).append(path)
    if len(folds) == 1 or any(len({split_of_file(path.name) for path in fold}) == 1 for fold in folds.values()):
        return paths
    first = folds[min(folds)]
    for path in set(paths).difference(first):
        dataset.ledger.mark(path, left_out("lists of other folds", "To use one, move the other folds' lists away."))
    return first


def apply_split_lists(dataset: Dataset, paths: list[Path], reading: int) -> None:
    if not paths:
        return
    if list(dataset.splits) != ["train"]:
        for path in paths:
            dataset.ledger.mark(path, left_out("lists of splits, which the data has without them"))
        return
    if reading > 1:
        paths = _first_fold(dataset, paths)
    listed: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: split_of_file(path.name) != "train"):
        dataset.ledger.mark(path, used("lists of splits"))
        for _, line in TextFile(path).lines():
            listed[_tidy(line)] = split_of_file(path.name) or "train"
    everything = dataset.splits["train"]
    dataset.splits["train"] = Split(everything.kind, bad_rows=everything.bad_rows)
    rest = None if "train" in listed.values() else "train"
    left: list[Record] = []
    found = {""}
    for record in everything.records:
        parts = Path(record.name or "").parts
        endings = ["/".join(parts[start:]) for start in range(len(parts))]
        endings += [os.path.splitext(ending)[0] for ending in endings if reading > 1]
        found.add(ending := next(filter(listed.__contains__, endings), ""))
        if split := listed[ending] if ending else rest:
            dataset.split(split, everything.kind).records.append(record)
        else:
            left.append(record)
    dataset.sources.append(f"{paths[0].parent}: splits from {quoted(path.name for path in paths)}")
    if left:
        dataset.dropped.append(("in no list of a split", left))
        images = {record.image for record in left}
        dataset.warnings.append(f"Left out, being in no split list: {counted(len(images), 'image')}.")
    if absent := [name for name in listed if name not in found]:
        dataset.warnings.append(
            f"The split lists name {counted(len(absent), 'image')} without a row: {quoted(absent, 3)}."
        )
