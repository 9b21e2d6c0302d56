"""BLEU-4 and CIDEr-D as the COCO caption benchmark defines them, in percent.

Text is lower-cased and split at punctuation, which is dropped. That is close to the benchmark's Java tokenizer, but not
the same.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

_WORD = re.compile(r"\w+(?:-\w+)*")
_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _grams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def bleu4(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """A corpus figure, with each caption measured against the reference closest to it in length."""
    matched, written = dict.fromkeys(_ORDERS, 1e-15), dict.fromkeys(_ORDERS, 1e-9)
    length = reference_length = 0
    for caption, given in zip(captions, references, strict=True):
        words, others = _words(caption), [_words(reference) for reference in given]
        length += len(words)
        reference_length += min((abs(len(other) - len(words)), len(other)) for other in others)[1]
        for order in _ORDERS:
            grams, most = _grams(words, order), Counter[tuple[str, ...]]()
            for other in others:
                most |= _grams(other, order)
            matched[order] += (grams & most).total()
            written[order] += grams.total()
    brevity = math.exp(min(0.0, 1 - reference_length / length)) if length else 0.0
    return 100 * brevity * math.prod(matched[order] / written[order] for order in _ORDERS) ** 0.25


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each caption's score. Word weights come from these references, so other sets of images are not comparable."""
    split = [[_words(reference) for reference in given] for given in references]
    images_with = Counter(
        gram for given in split for gram in {g for words in given for order in _ORDERS for g in _grams(words, order)}
    )

    def weighted(words: list[str], order: int) -> dict[tuple[str, ...], float]:
        return {g: n * math.log(len(split) / max(1, images_with[g])) for g, n in _grams(words, order).items()}

    def similarity(words: list[str], other: list[str], order: int) -> float:
        ours, theirs = weighted(words, order), weighted(other, order)
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        overlap = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
        return overlap / norms * math.exp(-((len(words) - len(other)) ** 2) / (2 * _LENGTH_SIGMA**2)) if norms else 0.0

    return [
        1000 * sum(similarity(words, other, order) for other in given for order in _ORDERS) / len(given) / len(_ORDERS)
        for words, given in zip(map(_words, captions), split, strict=True)
    ]
