"""How close generated texts come to their references: exact match, chrF, BLEU and ROUGE-L, all in percent."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

References = Sequence[Sequence[str]]
"""For each example, its one or more references."""

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters: each counts as a word
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")


def exact_match(prediction: str, references: Sequence[str]) -> bool:
    """Equal to any reference, apart from the amount of white space."""
    return any(prediction.split() == reference.split() for reference in references)


def chrf_counts(predictions: Sequence[str], references: References) -> np.ndarray:
    """(examples, 18): sacreBLEU's character n-gram counts, whose column sums give the chrF of any set of examples."""
    return np.array(CHRF()._extract_corpus_statistics(predictions, _streams(references)), dtype=np.int64)


def chrf_of(totals: np.ndarray) -> float:
    return float(CHRF()._compute_f_score(totals.tolist()))


def bleu(predictions: Sequence[str], references: References) -> tuple[float, str]:
    """Corpus BLEU with sacreBLEU's defaults, and the signature that says what they are."""
    metric = BLEU(force=True)  # `force` only silences a warning about texts that end in " ."
    return float(metric.corpus_score(predictions, _streams(references)).score), str(metric.get_signature())


def rouge_l(prediction: str, references: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of words, against the best reference."""
    predicted = _words(prediction)
    return max(
        200 * common_subsequence(predicted, words) / max(1, len(predicted) + len(words))
        for words in map(_words, references)
    )


def common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """The longest one's length, with a row of the usual table held in the bits of one integer (Hyyrö, 2004)."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    row = everything = (1 << len(first)) - 1
    for word in second:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & everything
    return len(first) - row.bit_count()


def _words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits. On ASCII these are the words of Google's ROUGE, which drops the rest."""
    return _WORD.findall("".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text.lower()))


def _streams(references: References) -> list[tuple[str | None, ...]]:
    """sacreBLEU's layout: every example's first reference, then every second one, with None where there is none."""
    return list(zip_longest(*references))
