"""An output with its differences from a reference marked, word by word."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from burnish.report.wording import clipped

# Scripts without spaces (Thai, kana, Han) are compared character by character.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\s*(?:[^\W{_UNSPACED}]+|\S)|\s+")
_MOST_CHARACTERS = 600


class Piece(NamedTuple):
    text: str
    kind: Literal["same", "extra", "missing"] = "same"


def marked(output: str, reference: str) -> list[Piece]:
    """The pieces that are not `missing` join to the output."""
    written, wanted = _words(output), _words(reference)
    pieces = []
    for change, start, stop, wanted_start, wanted_stop in _matcher(written, wanted).get_opcodes():
        if start < stop:
            pieces.append(Piece("".join(written[start:stop]), "same" if change == "equal" else "extra"))
        if change != "equal" and wanted_start < wanted_stop:
            pieces.append(Piece("".join(wanted[wanted_start:wanted_stop]), "missing"))
    return pieces


def nearest_reference(output: str, references: Sequence[str]) -> str:
    return max(references, key=lambda reference: _matcher(_words(output), _words(reference)).ratio(), default="")


def _words(text: str) -> list[str]:
    """Each with the space before it."""
    return _WORD.findall(clipped(text, _MOST_CHARACTERS))


def _matcher(first: list[str], second: list[str]) -> SequenceMatcher[str]:
    return SequenceMatcher(None, [word.strip() for word in first], [word.strip() for word in second], autojunk=False)
