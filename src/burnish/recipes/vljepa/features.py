"""A split as its distinct images, questions and texts, and the encoders' outputs for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from burnish.console import warn
from burnish.data.cache import CachedRows, weights_digest
from burnish.data.order import generator
from burnish.errors import InputError
from burnish.inference.activations import FrontInputs
from burnish.metrics.text import normalised_answer
from burnish.models.vljepa.processing_vljepa import VLJepaProcessor
from burnish.readers import Record
from burnish.recipes.vljepa.encoders import tokenised
from burnish.recipes.vljepa.encoding import Encoding, Rows
from burnish.recipes.vljepa.tails import ImageTail, TextTail

NO_QUESTION = -1
_UNKNOWN_TO_WARN, _UNKNOWN_TO_REFUSE = 0.01, 0.2


@dataclass
class Pairs:
    paths: list[str]
    digests: list[str]
    texts: list[str]
    """Captions and answers."""
    text_ids: list[list[int]]
    questions: list[str]
    question_ids: list[list[int]]
    rows: np.ndarray
    """(records, 3): the position of each record's image, its text, and its question or `NO_QUESTION`."""

    @classmethod
    def of(cls, records: Sequence[Record], digests: Mapping[str, str], processor: VLJepaProcessor) -> "Pairs":
        """Images are the same by content, and texts by their tokens. "Yes." and "yes" are one answer."""
        spellings: dict[str, str] = {}
        targets = [
            spellings.setdefault(normalised_answer(str(record.answer)), str(record.answer))
            if record.question
            else str(record.caption)
            for record in records
        ]
        texts, text_ids, text_rows = _distinct(targets, processor)
        questions, question_ids, question_rows = _distinct([r.question for r in records if r.question], processor)
        images: dict[str, tuple[int, str]] = {}
        rows = np.full((len(records), 3), NO_QUESTION)
        rows[:, 0] = [images.setdefault(digests[str(r.image)], (len(images), str(r.image)))[0] for r in records]
        rows[:, 1] = text_rows
        rows[[bool(record.question) for record in records], 2] = question_rows
        return cls([path for _, path in images.values()], list(images), texts, text_ids, questions, question_ids, rows)

    @property
    def captioned(self) -> np.ndarray:
        """The image and the text of each row without a question."""
        return self.rows[self.rows[:, 2] == NO_QUESTION, :2]

    @property
    def asked(self) -> np.ndarray:
        return self.rows[self.rows[:, 2] != NO_QUESTION]

    def answers(self) -> list[str]:
        """The commonest first."""
        texts, counts = np.unique(self.asked[:, 1], return_counts=True)
        return [self.texts[text] for text in texts[np.argsort(-counts, kind="stable")]]


def _distinct(texts: list[str], processor: VLJepaProcessor) -> tuple[list[str], list[list[int]], list[int]]:
    written = list(dict.fromkeys(texts))
    tokens = dict(zip(written, map(tuple, tokenised(processor.token_ids, written))))
    found: dict[tuple[int, ...], tuple[int, str]] = {}
    rows = [found.setdefault(tokens[text], (len(found), text))[0] for text in texts]
    return [text for _, text in found.values()], [list(ids) for ids in found], rows


def check_readable(splits: Sequence[Pairs], processor: VLJepaProcessor) -> None:
    """Texts of unknown tokens all look alike, and would count as right for one another's images."""
    limit, unknown_id = processor.max_text_tokens, processor.tokenizer.unk_token_id
    if cut := sum(len(ids) >= limit for pairs in splits for ids in pairs.text_ids):
        warn(f"{cut:,} texts reach the Y-encoder's limit of {limit} tokens, and are cut there.")
    rows = [(pairs.texts[text], pairs.text_ids[text]) for pairs in splits for text in pairs.rows[:, 1]]
    rows += [(pairs.questions[at], pairs.question_ids[at]) for pairs in splits for at in pairs.asked[:, 2]]
    words = sum(len(ids) for _, ids in rows) - processor.tokenizer.num_special_tokens_to_add() * len(rows)
    share = sum(ids.count(unknown_id) for _, ids in rows) / max(1, words)
    if share > _UNKNOWN_TO_WARN:
        example = next(text for text, ids in rows if unknown_id in ids)
        message = (
            f'The Y-encoder cannot read {share:.0%} of the words, as in "{example[:60]}". '
            "Use --preset base, which is multilingual, or name such an encoder with --y_encoder.name."
        )
        if share > _UNKNOWN_TO_REFUSE:
            raise InputError(message)
        warn(message)


def sample_of_images(records: list[Record], most: int | None, seed: int) -> list[Record]:
    """The records of at most so many images. A smaller sample lies within a larger one, so the cache serves both."""
    images = list(dict.fromkeys(record.image for record in records))
    if most is None or most >= len(images):
        return records
    kept = {images[position] for position in generator(seed, "sample").permutation(len(images))[:most]}
    return [record for record in records if record.image in kept]


@dataclass
class Features:
    """From the cache where an encoder is frozen, and otherwise as it now is."""

    encoding: Encoding
    records: list[Record]
    digests: Mapping[str, str]
    x_trains: bool = False
    y_trains: bool = False
    image_tail: ImageTail | None = None
    text_tail: TextTail | None = None
    _cached: dict[str, CachedRows] = field(default_factory=dict, init=False)
    _latest: dict[str, tuple[str, Rows]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.pairs = Pairs.of(self.records, self.digests, self.encoding.processor)

    def images(self) -> Rows:
        if self.image_tail:
            return self._once("images", self.image_tail.parts, partial(self.image_tail.tokens, self.front_inputs))
        return self.encoding.images(self.pairs.paths, lenient=True) if self.x_trains else self.cached("images")

    def texts(self) -> Rows:
        return self._read("texts", self.pairs.text_ids)

    def questions(self) -> Rows:
        return self._read("questions", self.pairs.question_ids)

    def _read(self, part: str, ids: list[list[int]]) -> Rows:
        if tail := self.text_tail:
            return self._once(part, tail.parts, lambda: tail.outputs(ids, self.cached(part), questions=part != "texts"))
        return self.encoding.texts(ids, questions=part != "texts") if self.y_trains else self.cached(part)

    def _once(self, part: str, weights: nn.Module, compute: Callable[[], Rows]) -> Rows:
        """A validation and the evaluation after it often want those of the same weights."""
        digest = weights_digest(weights)
        if part not in self._latest or self._latest[part][0] != digest:
            self._latest[part] = digest, compute()
        return self._latest[part][1]

    @cached_property
    def front_inputs(self) -> FrontInputs:
        assert self.image_tail
        return self.image_tail.inputs(self.pairs.paths, self.pairs.digests)

    def cached(self, part: str) -> CachedRows:
        """A frozen encoder's outputs, or for texts, the activations before the blocks that train."""
        if part not in self._cached:
            pairs, encoding = self.pairs, self.encoding
            if part == "images":
                self._cached[part] = encoding.cached_images(pairs.paths, pairs.digests)
            else:
                ids = pairs.text_ids if part == "texts" else pairs.question_ids
                tail, asks = self.text_tail, part == "questions"
                self._cached[part] = tail.activations(ids) if tail else encoding.cached_texts(ids, questions=asks)
        return self._cached[part]

    def targets(self) -> Tensor:
        """The unit vector of each distinct text."""
        return self.encoding.targets(self.pairs.text_ids, self.texts())

    def predictions(self) -> Tensor:
        """The predicted unit vector of each row."""
        images, rows = self.images(), self.pairs.rows
        vectors = self.encoding.predictions(images)[rows[:, 0]]
        if len(asked := self.pairs.asked):
            vectors[torch.from_numpy(rows[:, 2] >= 0)] = self.encoding.answers(
                images, self.questions(), asked[:, [0, 2]]
            )
        return vectors
