"""Cutting a stream of vectors where its meaning changes, by Ward's criterion between neighbours in time."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np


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
