"""One model's metrics on one split, and the paired bootstrap that compares two of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Headline = Callable[[np.ndarray], float]
"""The headline metric, in percent, from the column sums of `Evaluation.counts`."""

_RESAMPLES = 2000


@dataclass
class Evaluation:
    metrics: dict[str, float]
    counts: np.ndarray
    """(examples, k): what each independent example adds to the headline, such as (hits, tries)."""
    examples: list[dict[str, Any]] = field(default_factory=list)
    """What the model did, example by example, as JSON. The run keeps it in `evaluations/`."""
    notes: list[str] = field(default_factory=list)
    """What a reader must know about the metrics: the gallery's size, what was skipped, what they cannot tell."""


@dataclass(frozen=True)
class Comparison:
    verdict: Literal["better", "same", "worse"]
    low: float
    high: float


def percent_of(totals: np.ndarray) -> float:
    """The headline for counts of (hits, tries)."""
    return float(100 * totals[0] / totals[1])


def interval(counts: np.ndarray, headline: Headline) -> tuple[float, float]:
    """The 95% bootstrap interval of the headline."""
    low, high = np.percentile(_resampled(counts, headline), [2.5, 97.5])
    return float(low), float(high)


def compare(before: np.ndarray, after: np.ndarray, headline: Headline) -> Comparison:
    """The 95% interval of the gain, with both models scored on the same resamples of the examples."""
    if before.shape != after.shape:
        raise ValueError(f"a paired comparison needs the same examples, not {before.shape} and {after.shape}")
    low, high = np.percentile(_resampled(after, headline) - _resampled(before, headline), [2.5, 97.5])
    if len(before) < 5:  # even a gain on every one of four examples happens by chance more often than 5%
        return Comparison("same", float(low), float(high))
    return Comparison("better" if low > 0 else "worse" if high < 0 else "same", float(low), float(high))


def _resampled(counts: np.ndarray, headline: Headline) -> np.ndarray:
    random, size = np.random.default_rng(0), len(counts)
    counts = counts.astype(np.float64)
    return np.array(
        [headline(np.bincount(random.integers(size, size=size), minlength=size) @ counts) for _ in range(_RESAMPLES)]
    )
