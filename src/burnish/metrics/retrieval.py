"""Recall at K between images and their captions, in both directions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

KS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 24


@dataclass
class Retrieval:
    text_ranks: np.ndarray
    """For each distinct text, the rank of its best image, from 1; infinity where a score is not finite."""
    image_ranks: np.ndarray
    """For each image, the rank of its best text."""
    pairs: np.ndarray

    def metrics(self) -> dict[str, float]:
        ranks = {"t2i": self.text_ranks[self.pairs[:, 1]], "i2t": self.image_ranks}
        recalls = {f"{name}_r{k}": 100 * float((found <= k).mean()) for name, found in ranks.items() for k in KS}
        return {**recalls, "mean_recall": sum(recalls.values()) / len(recalls)}

    def counts(self) -> np.ndarray:
        """For each image: its captions' hits, its captions, its own hits, and 1. Hits are averaged over K."""
        images, texts = self.pairs.T
        text_hits, image_hits = (
            np.mean([found <= k for k in KS], axis=0) for found in (self.text_ranks, self.image_ranks)
        )
        columns = [np.bincount(images, text_hits[texts]), np.bincount(images), image_hits, np.ones_like(image_hits)]
        return np.stack(columns, axis=1)


def mean_recall(totals: np.ndarray) -> float:
    return float(50 * (totals[0] / totals[1] + totals[2] / totals[3]))


def retrieve(images: Tensor, texts: Tensor, pairs: np.ndarray) -> Retrieval:
    """`pairs` is (captions, 2): an image's row and a text's. A text is right for every image that has it."""
    images, texts = functional.normalize(images.float(), dim=1), functional.normalize(texts.float(), dim=1)
    return Retrieval(_best_ranks(texts, images, pairs[:, ::-1]), _best_ranks(images, texts, pairs), pairs)


def _best_ranks(queries: Tensor, gallery: Tensor, pairs: np.ndarray) -> np.ndarray:
    ranks = []
    rows = max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), rows):
        scores = (queries[start : start + rows] @ gallery.T).cpu()
        own = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + rows)]
        right = torch.zeros_like(scores, dtype=torch.bool)
        right[own[:, 0] - start, own[:, 1]] = True
        best = scores.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        # A tie counts against the model, or one that maps everything to a point would score 100.
        rank = 1.0 + ((scores >= best) & ~right).sum(dim=1)
        ranks.append(rank.masked_fill(~scores.isfinite().all(dim=1), torch.inf))
    return torch.cat(ranks).numpy()
