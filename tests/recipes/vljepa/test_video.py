import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.cli.predict import subtitles
from burnish.recipes.vljepa.video import Segment, live_segments, smoothed, ward_segments


def stream(vectors):
    return [Segment(time, time + 1, vector) for time, vector in enumerate(vectors)]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 25), st.integers(1, 8))
def test_ward_always_makes_the_join_that_adds_least_squared_error(length, count):
    vectors = np.random.default_rng(length).normal(size=(length, 3))

    def error(cuts):
        return sum(np.square(part - part.mean(axis=0)).sum() for part in np.split(vectors, cuts))

    cuts = list(range(1, length))
    while len(cuts) >= count:
        cuts = min(([other for other in cuts if other != cut] for cut in cuts), key=error)
    assert [segment.end for segment in ward_segments(stream(vectors), 0, count)] == [*cuts, length]


@pytest.mark.parametrize("length", [1, 2, 3, 9])
def test_the_window_is_a_centred_mean(length):
    vectors = np.random.default_rng(0).normal(size=(length, 2))
    expected = [vectors[max(0, time - 2) : time + 3].mean(axis=0) for time in range(length)]
    np.testing.assert_allclose([moment.mean for moment in smoothed(stream(vectors), 2)], expected)


def test_live_gives_a_segment_before_the_stream_ends():
    moments = iter(stream(np.eye(3).repeat([20, 4, 9], axis=0)))
    segments = live_segments(moments, threshold=0.5, memory=6)
    assert next(segments).end == 20
    assert moments.__length_hint__() == 12
    assert [segment.end for segment in segments] == [24, 33]


def test_a_caption_stays_text_in_subtitles():
    line = {"start": 59.9996, "end": 3661.5, "text": "a <b>dog</b>\n\n1 --> 2"}
    assert (
        list(subtitles([line], web=True))[1]
        == "1\n00:01:00.000 --> 01:01:01.500\na &lt;b&gt;dog&lt;/b&gt; 1 --&gt; 2\n"
    )
