"""The training rows as micro-batches: cached features where an encoder is frozen, raw inputs where it trains."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.cache import CachedRows
from burnish.data.order import EpochOrder, generator

_TEXTS_PADDED_TOGETHER = 32


@dataclass
class TokenRows:
    """Texts for a Y-encoder that trains."""

    ids: list[list[int]]
    pad_id: int
    fixed_length: int | None

    def load(self, chosen: np.ndarray) -> dict[str, Any]:
        """Each distinct text once, in groups of like length, and for each of `chosen` its place among them."""
        distinct, places = np.unique(chosen, return_inverse=True)
        order = np.argsort([len(self.ids[text]) for text in distinct], kind="stable")
        groups = np.array_split(distinct[order], -(-len(distinct) // _TEXTS_PADDED_TOGETHER))
        return {"groups": [self._padded(group) for group in groups], "places": torch.tensor(np.argsort(order)[places])}

    def _padded(self, group: np.ndarray) -> dict[str, Tensor]:
        lengths = torch.tensor([len(self.ids[text]) for text in group])
        real = torch.arange(self.fixed_length or int(lengths.max())) < lengths[:, None]
        ids = torch.full(real.shape, self.pad_id)
        ids[real] = torch.tensor([token for text in group for token in self.ids[text]], dtype=torch.long)
        return {"input_ids": ids} if self.fixed_length else {"input_ids": ids, "attention_mask": real.long()}


@dataclass
class PairBatches:
    rows: np.ndarray
    order: EpochOrder
    images: CachedRows
    texts: CachedRows | TokenRows
    noise: Tensor | None
    """For each feature, the deviation of a shift that is drawn for each sample: a cache's stand-in for augmentation."""

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def size(self, step: int) -> int:
        return len(self.order.indices(step))

    def load(self, step: int, start: int, stop: int) -> dict[str, Any]:
        images, texts = self.rows[self.order.indices(step)[start:stop]].T
        tokens = self.images[images]
        if self.noise is not None:
            shifts = generator(self.order.seed, "noise", step).standard_normal((stop, len(self.noise)), np.float32)
            tokens += torch.from_numpy(shifts[start:, None]) * self.noise
        return {
            "start": start,
            "keys": torch.from_numpy(np.stack([images, texts], axis=1)),
            "images": tokens,
            "texts": self.texts.load(texts) if isinstance(self.texts, TokenRows) else self.texts[texts],
        }
