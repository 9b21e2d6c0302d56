"""When two short answers count as the same."""

import re

_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
# Signs and decimal points stay with their numbers: -1.5 is not 15.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[^\W\d_]+|[+#%]")


def normalised_answer(answer: str) -> str:
    """Without case, punctuation or articles, and with number words as digits."""
    words = [str(_NUMBERS.index(word)) if word in _NUMBERS else word for word in _WORD.findall(answer.casefold())]
    return " ".join([word for word in words if word not in _ARTICLES] or words) or answer.strip()


def is_closed(answer: str) -> bool:
    return normalised_answer(answer) in ("yes", "no")
