import numpy as np
import pytest

from burnish.metrics.evaluation import compare, from_totals, percent_of
from burnish.runs.verdict import Verdict


def words(before, after, of):
    counts = (np.stack([np.arange(of) < hits, np.ones(of)], axis=1) for hits in (before, after))
    found = compare(*counts, from_totals(percent_of))
    summary = {"released_step": 9, "verdict": found.verdict, "gain_intervals": {"after": [found.low, found.high]}}
    return Verdict(summary).words


@pytest.mark.parametrize(
    ("before", "after", "of", "expected"),
    [
        (8, 4, 10, "too few examples to tell"),
        (10, 10, 10, "too few examples to tell"),
        (0, 4, 4, "too few examples to tell"),
        (800, 799, 1000, "no clear change from the starting model"),
        (800, 400, 1000, "worse than the starting model"),
        (800, 820, 1000, "better than the starting model"),
    ],
)
def test_only_a_narrow_interval_says_that_nothing_changed(before, after, of, expected):
    assert words(before, after, of) == expected
