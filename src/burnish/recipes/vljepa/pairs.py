"""A split as its distinct images, its distinct texts, and the rows that pair them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from burnish.data.order import generator
from burnish.models.vljepa.processing_vljepa import VLJepaProcessor
from burnish.readers import Record


@dataclass
class Pairs:
    paths: list[str]
    digests: list[str]
    texts: list[str]
    text_ids: list[list[int]]
    rows: np.ndarray
    """(records, 2): the position of each record's image, and of its text."""

    @classmethod
    def of(cls, records: Sequence[Record], digests: Mapping[str, str], processor: VLJepaProcessor) -> "Pairs":
        """Images are the same by content, and texts where they give the same tokens."""
        written = list(dict.fromkeys(str(record.caption) for record in records))
        tokens = dict(zip(written, map(tuple, processor.token_ids(written))))
        images: dict[str, tuple[int, str]] = {}
        texts: dict[tuple[int, ...], tuple[int, str]] = {}
        rows = []
        for record in records:
            path, text = str(record.image), str(record.caption)
            image_row, _ = images.setdefault(digests[path], (len(images), path))
            text_row, _ = texts.setdefault(tokens[text], (len(texts), text))
            rows.append((image_row, text_row))
        return cls(
            paths=[path for _, path in images.values()],
            digests=list(images),
            texts=[text for _, text in texts.values()],
            text_ids=[list(ids) for ids in texts],
            rows=np.array(rows),
        )


def sample_of_images(records: list[Record], most: int | None, seed: int) -> list[Record]:
    """The records of at most so many images. A smaller sample lies within a larger one, so the cache serves both."""
    images = list(dict.fromkeys(record.image for record in records))
    if most is None or most >= len(images):
        return records
    kept = {images[position] for position in generator(seed, "sample").permutation(len(images))[:most]}
    return [record for record in records if record.image in kept]
