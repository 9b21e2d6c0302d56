import pytest
import sacrebleu

from burnish.metrics.text import (
    bleu,
    bleu4,
    chrf_counts,
    chrf_of,
    cider,
    exact_match,
    normalised_answer,
    rouge,
)


def test_known_values():
    predictions = ["SELECT name FROM singer WHERE age > 30", "The cat sat."]
    references = [["SELECT name FROM singer WHERE age >= 30"], ["The cat sat down."]]
    assert bleu(predictions, references)[0] == pytest.approx(67.318214)
    assert chrf_of(chrf_counts(predictions, references).sum(0)) == pytest.approx(83.871192)


def test_uneven_numbers_of_references_and_an_empty_prediction():
    predictions = ["the pub is by the river", "", "it serves cheap food all day"]
    references = [["a pub", "the pub is near the river"], ["nothing"], ["it serves food all day"]]
    streams = [["a pub", "nothing", "it serves food all day"], ["the pub is near the river", None, None]]
    counts = chrf_counts(predictions, references)
    assert chrf_of(counts.sum(0)) == pytest.approx(sacrebleu.corpus_chrf(predictions, streams).score)
    assert chrf_of(counts[0]) == pytest.approx(sacrebleu.sentence_chrf(predictions[0], references[0]).score)
    assert bleu(predictions, references)[0] == pytest.approx(sacrebleu.corpus_bleu(predictions, streams).score)


def test_exact_match_forgives_only_white_space():
    assert exact_match(" a  <\n3", ["b", "a < 3"])
    assert not exact_match("a <3", ["a < 3"])
    assert not exact_match("A < 3", ["a < 3"])


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("Police killed the gunman.", ["the gunman kill police", "police kill the gunman"], 75),
        ("привет мир", ["привет"], 200 / 3),
        ("你好吗", ["你好"], 80),
        ("", ["?"], 0),
    ],
)
def test_rouge_l_by_hand(prediction, references, expected):
    assert rouge(prediction, references)["rouge_l"] == pytest.approx(expected)


def test_rouge1_ignores_the_order_of_words_and_each_takes_its_own_best_reference():
    scores = rouge("d c b a", ["a b c d", "d c x y"])
    assert scores == pytest.approx({"rouge1": 100, "rouge_l": 50})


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
