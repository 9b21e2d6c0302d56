import numpy as np
import pytest

from burnish.metrics.class_scores import accuracy_of_surest, balanced_accuracy, macro_f1, mean_average_precision


def plain_average_precision(scores, truths, weights):
    """The sum, over distinct thresholds, of the precision times the recall that each adds."""
    total = recalled = 0
    for threshold in sorted(set(scores), reverse=True):
        above = scores >= threshold
        recall = (weights * truths)[above].sum() / (weights * truths).sum()
        if recall > recalled:
            total += (recall - recalled) * (weights * truths)[above].sum() / weights[above].sum()
        recalled = recall
    return total


@pytest.mark.parametrize("seed", range(5))
def test_mean_average_precision_with_ties_weights_and_an_absent_label(seed):
    random = np.random.default_rng(seed)
    scores, truths = random.integers(6, size=(30, 4)).astype(float), random.random((30, 4)) < [0.5, 0.2, 0.05, 0]
    weights = np.stack([np.ones(30), random.exponential(size=30), random.integers(2, size=30)])
    for row, found in zip(weights, mean_average_precision(np.hstack([scores, truths]), weights)):
        each = [plain_average_precision(score, truth, row) for score, truth in zip(scores.T, truths.T) if row @ truth]
        assert found == pytest.approx(100 * np.mean(each))


def test_the_scores_of_a_confusion_worked_by_hand():
    truths, predicted = np.eye(4, dtype=bool)[[0, 0, 0, 0, 1, 1]], np.eye(4, dtype=bool)[[0, 0, 0, 1, 1, 2]]
    assert balanced_accuracy(predicted, truths) == pytest.approx(100 * (3 / 4 + 1 / 2) / 2)
    assert macro_f1(predicted, truths) == pytest.approx(100 * (6 / 7 + 1 / 2 + 0) / 3)
    assert accuracy_of_surest(np.array([0.2, 0.9, 0.8, 0.1]), np.array([True, True, False, True]), 0.5) == 50
