"""Selective decoding: a video becomes a stream of vectors, and the decoder runs once for each change of meaning."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from burnish.errors import InputError
from burnish.metrics.neighbours import nearest
from burnish.readers.video import sampled_frames
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.segments import Segment, live_segments, smoothed, ward_segments

THRESHOLD = 0.5
"""In seconds times squared distance: two unrelated pictures, each shown for a second, cost about 0.9 to join."""

_FRAMES_PER_SECOND = 3
_WINDOW_REACH = 1
LIVE_MEMORY = 4 * _FRAMES_PER_SECOND


def moments(encoding: Encoding, path: str) -> Iterator[Segment]:
    """One for each sampled frame, with the mean predicted vector of a one-second window around it."""
    return smoothed(_frames(encoding, path), _WINDOW_REACH)


def _frames(encoding: Encoding, path: str) -> Iterator[Segment]:
    frames = sampled_frames(path, _FRAMES_PER_SECOND, encoding.preprocessing.size[0])
    start = 0.0
    while batch := list(islice(frames, encoding.images_at_once)):
        vectors = encoding.predictions(encoding.visual_batches([picture for _, picture in batch]))
        for (end, _), vector in zip(batch, vectors.numpy()):
            yield Segment(start, end, vector)
            start = end


def narrate(
    encoding: Encoding, path: str, *, live: bool, threshold: float, count: int | None
) -> Iterator[dict[str, Any]]:
    if live and count is not None:
        raise InputError("Live narration cannot know the number of segments ahead. Set the threshold instead.")
    if not threshold > 0:
        raise InputError(f"The threshold is {threshold}. Give a number above 0.")
    stream = moments(encoding, path)
    segments = live_segments(stream, threshold, LIVE_MEMORY) if live else iter(ward_segments(stream, threshold, count))
    return (
        _line(path, segment, text=encoding.written(torch.from_numpy(segment.mean)[None])[0]) for segment in segments
    )


def search(encoding: Encoding, path: str, query: torch.Tensor, top: int) -> list[dict[str, Any]]:
    segments = ward_segments(moments(encoding, path), THRESHOLD)
    cosines, rows = nearest(query, np.stack([segment.mean for segment in segments]), top)
    return [_line(path, segments[row], score=score) for row, score in zip(rows[0].tolist(), cosines[0].tolist())]


def _line(path: str, segment: Segment, **fields: Any) -> dict[str, Any]:
    return {"path": path, "start": round(segment.start, 3), "end": round(segment.end, 3), **fields}
