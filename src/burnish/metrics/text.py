"""How close texts come to their references, in percent: generated texts, short answers and captions."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

References = Sequence[Sequence[str]]
"""For each example, its one or more references."""

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters: each counts as a word
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")

_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
# Signs and decimal points stay with their numbers: -1.5 is not 15.
_PIECE = re.compile(r"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*|[^\W\d_]+(?:-$)?|\S")

_CAPTION_WORD = re.compile(r"\w+(?:-\w+)*")
_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6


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


def rouge(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """The F-measures of shared words and of their longest common subsequence, each against its best reference."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rougeL"], tokenizer=SimpleNamespace(tokenize=_words))
    scores = scorer.score_multi(list(references), prediction)
    return {"rouge1": 100 * scores["rouge1"].fmeasure, "rouge_l": 100 * scores["rougeL"].fmeasure}


def _words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits. On ASCII these are the words of Google's ROUGE, which drops the rest."""
    return _WORD.findall("".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text.lower()))


def _streams(references: References) -> list[tuple[str | None, ...]]:
    """sacreBLEU's layout: every example's first reference, then every second one, with None where there is none."""
    return list(zip_longest(*references))


def normalised_answer(answer: str) -> str:
    """Without case, punctuation or articles, and with number words as digits. Symbols and "hepatitis A" stay."""
    pieces = _PIECE.findall(unicodedata.normalize("NFC", answer).casefold().strip())
    words = [str(_NUMBERS.index(word)) if word in _NUMBERS else word for word in pieces if not _is_punctuation(word)]
    return " ".join([word for word in words[:-1] if word not in _ARTICLES] + words[-1:]) or answer.strip()


def _is_punctuation(piece: str) -> bool:
    return len(piece) == 1 and piece not in "#%" and unicodedata.category(piece).startswith("P")


def is_closed(answer: str) -> bool:
    return normalised_answer(answer) in ("yes", "no")


def _caption_words(text: str) -> list[str]:
    return _CAPTION_WORD.findall(text.lower())


def _grams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def bleu4(captions: Sequence[str], references: References) -> float:
    """Over the corpus, with each caption measured against the reference closest to it in length."""
    matched, written = dict.fromkeys(_ORDERS, 1e-15), dict.fromkeys(_ORDERS, 1e-9)
    length = reference_length = 0
    for caption, given in zip(captions, references, strict=True):
        words, others = _caption_words(caption), [_caption_words(reference) for reference in given]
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


def cider(captions: Sequence[str], references: References) -> list[float]:
    """Each caption's score. Word weights come from these references, so other sets of images are not comparable."""
    split = [[_caption_words(reference) for reference in given] for given in references]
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
        for words, given in zip(map(_caption_words, captions), split, strict=True)
    ]
