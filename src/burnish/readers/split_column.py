"""The column that gives each row its split."""

from pathlib import Path
from typing import Any, NamedTuple

from burnish.readers.cells import BadCell, as_flag
from burnish.readers.choosers import Chooser
from burnish.readers.column_names import USUAL
from burnish.readers.names import SPLITS, plain, quoted, split_of_path, words

_USUAL_NAMES = ("split", "set", "subset")
_OTHER_NAMES = {"split", "set", "dataset", "partition", "usage", "phase", "stage", "mode", "fold"}


class SplitColumn(NamedTuple):
    name: str
    if_true: str | None = None
    """For a column of yes and no, such as "is_valid", the split that yes means."""

    def split(self, cell: Any) -> str | None:
        if self.if_true and (flag := as_flag(cell)) is not None:
            return self.if_true if flag else "test" if self.if_true == "train" else "train"
        if (name := str(cell or "").strip().lower()) and name not in SPLITS:
            raise BadCell(f'the split {quoted([name])} is not "train", "val" or "test". Correct it.')
        return SPLITS.get(name)


def find_split_column(chooser: Chooser, reading: int) -> SplitColumn | None:
    name = next((name for key in _USUAL_NAMES for name in chooser.named(key)), None)
    values = chooser.values(name) if name else []
    if name and (not values or any(str(value).strip().lower() in SPLITS for value in values)):
        return SplitColumn(name)
    if reading > 1 and (found := _by_content(chooser)):
        return found
    is_json = chooser.table.file.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson"))
    return SplitColumn("split") if is_json and not name else None  # It may first appear far down the file.


def _by_content(chooser: Chooser) -> SplitColumn | None:
    # In train.csv, a column of such words may tell where each row was before the data was divided anew.
    is_one_split = split_of_path(Path(chooser.table.file).parts[-2:]) is not None
    for name in chooser.table.columns:
        if plain(name) in USUAL or not chooser.is_free(name) or not (values := chooser.values(name)):
            continue
        named = words(name)
        if named[:1] == ["is"] and SPLITS.keys() & named[1:2] and all(as_flag(cell) is not None for cell in values):
            are_all_sound = named[1:] == ["valid"] and all(map(as_flag, values))
            if not are_all_sound:
                return SplitColumn(name, SPLITS[named[1]])
        # The first rows may all be of one split, and "train" is a class of vehicles too.
        are_splits = not is_one_split and all(str(cell).strip().lower() in SPLITS for cell in values)
        if are_splits and (len(set(values)) > 1 or _OTHER_NAMES.intersection(named)):
            return SplitColumn(name)
    return None
