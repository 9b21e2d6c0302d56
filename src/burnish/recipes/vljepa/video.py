"""Selective decoding: a video becomes a stream of vectors, and the decoder runs once for each change of meaning.

The stream is cut by Ward's criterion between neighbours in time.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from burnish.errors import InputError
from burnish.metrics.neighbours import nearest
from burnish.readers.video import sampled_frames
from burnish.recipes.vljepa.encoding import Encoding

THRESHOLD = 0.5
"""In seconds times squared distance: two unrelated pictures, each shown for a second, cost about 0.9 to join."""

_FRAMES_PER_SECOND = 3
_WINDOW_REACH = 1
LIVE_MEMORY = 4 * _FRAMES_PER_SECOND


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    mean: np.ndarray

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def joined(self, later: "Segment") -> "Segment":
        mean = (self.seconds * self.mean + later.seconds * later.mean) / (self.seconds + later.seconds)
        return Segment(self.start, later.end, mean)

    def cost_of_joining(self, later: "Segment") -> float:
        """The growth in squared distance from the mean, summed over time, so that the sampling rate does not matter."""
        weight = self.seconds * later.seconds / (self.seconds + later.seconds)
        return weight * float(np.square(self.mean - later.mean).sum())


def smoothed(moments: Iterable[Segment], reach: int) -> Iterator[Segment]:
    """Each moment with the mean of a window that reaches so many moments to either side."""
    window: deque[Segment] = deque(maxlen=2 * reach + 1)
    waiting = 0

    def next_centre() -> Segment:
        centre = len(window) - waiting
        near = list(window)[max(0, centre - reach) :]
        return Segment(window[centre].start, window[centre].end, np.mean([moment.mean for moment in near], axis=0))

    for moment in moments:
        window.append(moment)
        waiting += 1
        if waiting > reach:
            yield next_centre()
            waiting -= 1
    while waiting:
        yield next_centre()
        waiting -= 1


def ward_segments(moments: Iterable[Segment], threshold: float, count: int | None = None) -> list[Segment]:
    """Join the cheapest neighbours until `count` segments are left, or else until each join costs over `threshold`."""
    segments = dict(enumerate(moments))
    after = {key: key + 1 for key in segments}
    before = {key: key - 1 for key in segments}
    joins: list[tuple[float, int, float]] = []

    def offer(left: int) -> None:
        if left in segments and after[left] in segments:
            right = segments[after[left]]
            heapq.heappush(joins, (segments[left].cost_of_joining(right), left, right.end))

    for key in segments:
        offer(key)
    while joins and len(segments) > (count or 1):
        cost, left, end = heapq.heappop(joins)
        right = after[left]
        if left not in segments or right not in segments or segments[right].end != end:
            continue  # one of the two has been joined to another since
        if count is None and cost > threshold:
            break
        segments[left] = segments[left].joined(segments.pop(right))
        after[left], before[after[right]] = after[right], left
        offer(left)
        offer(before[left])
    return list(segments.values())


def live_segments(moments: Iterable[Segment], threshold: float, memory: int) -> Iterator[Segment]:
    """Give out a segment as soon as some run of the latest `memory` moments costs over `threshold` to join to it."""
    settled: Segment | None = None
    recent: list[Segment] = []
    for moment in moments:
        recent.append(moment)
        if settled is None or len(recent) > memory:
            settled = _whole([settled, recent.pop(0)])
        splits = [(_whole([settled, *recent[:cut]]), _whole(recent[cut:]), cut) for cut in range(len(recent))]
        if splits:
            earlier, later, cut = max(splits, key=lambda split: split[0].cost_of_joining(split[1]))
            if earlier.cost_of_joining(later) > threshold:
                yield earlier
                settled, recent = recent[cut], recent[cut + 1 :]
    if settled is not None:
        yield _whole([settled, *recent])


def _whole(parts: Iterable[Segment | None]) -> Segment:
    whole, *others = (part for part in parts if part is not None)
    for part in others:
        whole = whole.joined(part)
    return whole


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
