"""The encoders' outputs for one split: from the cache where an encoder is frozen, and otherwise as it now is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from burnish.data.cache import CachedRows
from burnish.readers import Record
from burnish.recipes.vljepa.encoding import Encoding, Rows
from burnish.recipes.vljepa.pairs import Pairs


@dataclass
class Features:
    encoding: Encoding
    records: list[Record]
    digests: Mapping[str, str]
    x_trains: bool = False
    y_trains: bool = False
    _cached: dict[str, CachedRows] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.pairs = Pairs.of(self.records, self.digests, self.encoding.processor)

    def images(self) -> Rows:
        return self.encoding.images(self.pairs.paths, lenient=True) if self.x_trains else self.cached("images")

    def texts(self) -> Rows:
        return self.encoding.texts(self.pairs.text_ids) if self.y_trains else self.cached("texts")

    def questions(self) -> Rows:
        return (
            self.encoding.texts(self.pairs.question_ids, questions=True) if self.y_trains else self.cached("questions")
        )

    def cached(self, part: str) -> CachedRows:
        if part not in self._cached:
            pairs, encoding = self.pairs, self.encoding
            if part == "images":
                self._cached[part] = encoding.cached_images(pairs.paths, pairs.digests)
            else:
                ids = pairs.text_ids if part == "texts" else pairs.question_ids
                self._cached[part] = encoding.cached_texts(ids, questions=part == "questions")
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
