import pytest

from burnish.metrics.text import normalised_answer


@pytest.mark.parametrize(
    ("one", "other"),
    [("Yes.", "yes"), ("The left lung", "left  lung"), ("Two", "2"), ("x-ray", "X ray"), ("é", "e\u0301")],
)
def test_spellings_of_one_answer_are_the_same(one, other):
    assert normalised_answer(one) == normalised_answer(other)


@pytest.mark.parametrize(
    "pair", ["<5 cm|>5 cm", "$5|€5", "B-|B", ".5|5", "-1.5|15", "hepatitis A|hepatitis", "काला|केला", "C#|C", "?|!"]
)
def test_different_answers_stay_different(pair):
    assert len(set(map(normalised_answer, pair.split("|")))) == 2
