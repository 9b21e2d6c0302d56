"""One label for each image, or several: told from all the labels together, since the first rows may not show it."""

import re
from collections import Counter
from collections.abc import Collection

from burnish.readers.names import quoted
from burnish.readers.record import Record

_SEPARATORS = ("|", ";", ",", " ")


def settle_labels(records: list[Record], separator: str | None, *, is_plural: bool) -> str | None:
    """Make every label a list, or none. `is_plural` is for a column such as "tags". Returns a note on any guess."""
    cells = {record.label for record in records if isinstance(record.label, str)}
    note, has_none = None, bool(cells) and any(record.label is None for record in records)
    if separator is None and (separator := next((s for s in _SEPARATORS if _divides(s, cells, is_plural)), None)):
        example = min(cell for cell in cells if separator in cell)
        note = (
            f'Labels such as {quoted([example])} are read as several, with "{separator}" between them. '
            'If each is one label, give --data.label_separator "".'
        )
    if separator and (has_none or any(separator in cell for cell in cells)):
        parts = {cell: _parts(cell, separator) for cell in cells}
        for record in records:
            if not isinstance(record.label, list):
                record.label = list(parts[record.label]) if record.label else []
        return note
    lists = [record for record in records if isinstance(record.label, list)]
    if all(len(record.labels) == 1 for record in lists):
        for record in lists:
            record.label = record.labels[0]
    else:
        for record in records:
            if isinstance(record.label, str):
                record.label = [record.label]
    return None


def among(labels: list[str], known: Collection[str]) -> list[str]:
    """For a model whose labels are `known`: a cell that joins some of them is split, whatever the other cells show."""
    found: list[str] = []
    for label in labels:
        readings = [[label], *(_parts(label, separator) for separator in _SEPARATORS)]
        found += next((parts for parts in readings if all(part in known for part in parts)), [label])
    return found


def _parts(cell: str, separator: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, cell.split(separator)))))


def _divides(separator: str, cells: Collection[str], is_plural: bool) -> bool:
    """Labels come back alone and in other company, as the words of "tench, Tinca tinca" and "hot dog" do not."""
    parts = {part for cell in cells if separator in cell for part in _parts(cell, separator)}
    if not parts:
        return False
    company = Counter(part for cell in cells for part in _parts(cell, separator))
    recurring = sum(company[part] > 1 for part in parts) / len(parts)
    alone = sum(part in cells for part in parts) / len(parts)
    if separator in "|;":
        return is_plural or recurring >= 0.5
    if separator == ",":
        return recurring >= 0.5 and (is_plural or alone >= 0.5)
    are_codes = all(re.fullmatch(r"\d+|\w+_\w+", part) for part in parts)
    return alone >= 0.8 or (recurring >= 0.5 and (are_codes or (is_plural and alone > 0)))
