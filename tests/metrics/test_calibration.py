import pytest
import torch

from burnish.metrics.calibration import best_thresholds, calibrate, calibration_error, cross_calibrated


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return 2 * torch.randn(4000, 3)


def test_the_temperature_of_drawn_labels_is_found(logits):
    targets = torch.multinomial(logits.softmax(1), 1)[:, 0]
    torch.testing.assert_close(calibrate(50 * logits, targets).scale, torch.full((3,), 1 / 50), rtol=0.06, atol=0)


def test_each_labels_scale_and_shift_are_found(logits):
    scale, shift = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([-2.0, 0.0, 1.0])
    found = calibrate(logits, torch.bernoulli((scale * logits + shift).sigmoid()))
    torch.testing.assert_close((found.scale, found.shift), (scale, shift), rtol=0.1, atol=0.1)


def test_few_examples_without_a_mistake_leave_some_doubt():
    logits, targets = 100 * torch.eye(2).repeat(4, 1), torch.tensor([0, 1] * 4)
    assert 0.9 < calibrate(logits, targets).probabilities(logits).max() < 0.97


@pytest.mark.parametrize("several", [False, True])
def test_an_examples_own_label_does_not_reach_its_calibration(logits, several):
    logits = logits[:40]
    targets = (logits > 0).float() if several else logits.argmax(1)
    changed = targets.clone()
    changed[7] = 1 - targets[7] if several else logits[7].argmin()
    one, other = cross_calibrated(logits, targets), cross_calibrated(logits, changed)
    assert all(torch.equal(first[7], second[7]) for first, second in zip(one, other))
    assert not torch.equal(one[0][8], other[0][8])


def test_the_calibration_error_worked_by_hand():
    confidences, correct = torch.tensor([0.91, 0.99, 1.0, 0.55, 0.55]), torch.tensor([1, 0, 1, 1, 1])
    assert calibration_error(confidences, correct) == pytest.approx(100 * (0.9 + 0.9) / 5)


def test_no_other_threshold_has_a_better_f1(logits):
    scores = logits[:60].sigmoid().round(decimals=1).clamp(0.1, 0.9)
    truths = torch.bernoulli(scores)

    def f1(label, threshold):
        predicted = scores[:, label] >= threshold
        return 2 * truths[predicted, label].sum() / (predicted.sum() + truths[:, label].sum())

    for label, threshold in enumerate(best_thresholds(scores, truths)):
        assert f1(label, threshold) == max(f1(label, other) for other in scores[:, label])


def test_one_bad_mistake_among_two_examples_leaves_the_scores_apart():
    logits = torch.tensor([[2.0, -2.0], [5.0, -5.0]])
    assert (calibrate(logits, torch.tensor([0, 1])).probabilities(logits)[:, 0] > 0.55).all()


def test_a_label_that_no_held_out_example_has_can_still_be_given(logits):
    truths = torch.bernoulli(logits.sigmoid())
    logits[:, 2], truths[:, 2] = -logits[:, 2].abs(), 0
    found = calibrate(logits, truths)
    assert found.probabilities(torch.full((1, 3), 2.0))[0, 2].item() == pytest.approx(0.881, abs=0.02)
