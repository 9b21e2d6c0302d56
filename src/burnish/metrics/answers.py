"""When two short answers count as the same."""

import re
import unicodedata

_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
# Signs and decimal points stay with their numbers: -1.5 is not 15.
_PIECE = re.compile(r"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*|[^\W\d_]+(?:-$)?|\S")


def normalised_answer(answer: str) -> str:
    """Without case, punctuation or articles, and with number words as digits. Symbols and "hepatitis A" stay."""
    pieces = _PIECE.findall(unicodedata.normalize("NFC", answer).casefold().strip())
    words = [str(_NUMBERS.index(word)) if word in _NUMBERS else word for word in pieces if not _is_punctuation(word)]
    return " ".join([word for word in words[:-1] if word not in _ARTICLES] + words[-1:]) or answer.strip()


def _is_punctuation(piece: str) -> bool:
    return len(piece) == 1 and piece not in "#%" and unicodedata.category(piece).startswith("P")


def is_closed(answer: str) -> bool:
    return normalised_answer(answer) in ("yes", "no")
