import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.metrics.text import bleu, chrf_counts, chrf_of, common_subsequence, exact_match, rouge_l


def test_known_figures():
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
    assert rouge_l(prediction, references) == pytest.approx(expected)


@settings(derandomize=True, max_examples=60)
@given(st.text("abc"), st.text("abcd"))
def test_common_subsequence_is_the_tables(first, second):
    row = [0] * (len(second) + 1)
    for one in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if one == other else max(above[place + 1], row[-1]))
    assert common_subsequence(first, second) == row[-1]
