import pytest

from burnish.metrics.text import bleu4, cider, normalised_answer

CAPTIONS = ["A dog runs on grass.", "two men ride bikes", "a girl jumps into the water"]
REFERENCES = [
    ["a dog runs on the grass", "a brown dog runs on green grass"],
    ["two men ride red bikes", "two men ride bikes down a hill"],
    ["a child jumps into the pool", "a girl jumps into a pool"],
]


def test_the_figures_are_those_of_pycocoevalcap():
    assert bleu4(CAPTIONS, REFERENCES) == pytest.approx(64.9029, abs=1e-3)
    assert cider(CAPTIONS, REFERENCES) == pytest.approx([500.7762, 524.7573, 417.1683], abs=1e-3)


def test_empty_captions_score_nothing():
    assert bleu4([""] * 3, REFERENCES) == 0 and cider([""] * 3, REFERENCES) == [0, 0, 0]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Yes.", "yes", True),
        ("The X-ray", "x ray", True),
        ("Two", "2", True),
        ("1.5", "15", False),
        ("-1", "1", False),
        ("A", "the", False),
    ],
)
def test_answers_that_count_as_the_same(one, other, same):
    assert (normalised_answer(one) == normalised_answer(other)) == same
