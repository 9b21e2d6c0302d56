"""Retrieval figures for one split, with examples that a person can read."""

import numpy as np
from torch import Tensor

from burnish.data.order import generator
from burnish.metrics.evaluation import Evaluation
from burnish.metrics.retrieval import KS, retrieve
from burnish.recipes.vljepa.pairs import Pairs

_EXAMPLES = 300
_IMAGES_SHOWN = 5


def evaluate_retrieval(pairs: Pairs, images: Tensor, texts: Tensor) -> Evaluation:
    """`images` and `texts` are unit vectors, one for each of the split's distinct images and texts."""
    found = retrieve(images, texts, pairs.rows)
    notes = [f"Recall is among {len(images):,} images and {len(texts):,} distinct captions."]
    if len(images) <= max(KS):
        notes.append("With so few images, recall at 5 and at 10 says little or nothing.")
    if len(texts) < 0.95 * len(np.unique(pairs.rows, axis=0)):
        notes.append("Many images share a caption, which counts as right for each of them.")
    examples = []
    for image, text in pairs.rows[np.sort(generator("examples").permutation(len(pairs.rows))[:_EXAMPLES])].tolist():
        nearest = (images @ texts[text]).topk(min(_IMAGES_SHOWN, len(images))).indices.tolist()
        examples.append(
            {
                "query": pairs.texts[text],
                "image": pairs.paths[image],
                "rank": int(min(found.text_ranks[text], len(images))),
                "found": [pairs.paths[position] for position in nearest],
            }
        )
    return Evaluation(found.metrics(), found.counts(), examples, notes)
