from math import comb

import numpy as np
import pytest

from burnish.metrics.evaluation import Evaluation, compare, from_totals, headline_interval, interval, percent_of

PERCENT = from_totals(percent_of)


def hits(count, of):
    return np.stack([np.arange(of) < count, np.ones(of)], axis=1)


def mean_score(counts, weights):
    return 100 * (weights @ counts[:, 0]) / weights.sum(axis=1)


@pytest.mark.parametrize(("count", "of"), [(200, 400), (10, 10), (0, 30), (2, 100), (1, 3)])
def test_the_interval_of_hits_is_clopper_and_pearsons(count, of):
    rates = np.linspace(0, 1, 1001)
    chances = np.array([float(comb(of, k)) * rates**k * (1 - rates) ** (of - k) for k in range(of + 1)])
    plausible = 100 * rates[(chances[count:].sum(axis=0) > 0.025) & (chances[: count + 1].sum(axis=0) > 0.025)]
    low, high = plausible[0], plausible[-1]
    assert interval(hits(count, of), PERCENT) == pytest.approx((low, high), abs=0.08 * (high - low))


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [(200, 210, "better"), (200, 201, "same"), (210, 200, "worse")]
)
def test_pairing_sees_a_gain_that_the_two_intervals_would_hide(before, after, verdict):
    assert compare(hits(before, 400), hits(after, 400), PERCENT).verdict == verdict


@pytest.mark.parametrize(("gained", "candidates"), [(4, 1), (7, 1), (7, 20), (13, 20), (9, 200), (17, 200)])
@pytest.mark.parametrize("of", [17, 300])
def test_the_verdict_on_hits_is_the_sign_tests(gained, candidates, of):
    is_clear = 0.5**gained < 0.025 / candidates
    assert (compare(hits(0, of), hits(gained, of), mean_score, candidates).verdict == "better") == is_clear


@pytest.mark.parametrize("examples", [1, 10])
def test_a_few_examples_that_agree_do_not_show_that_the_models_do(examples):
    found = compare(hits(0, examples), hits(0, examples), PERCENT)
    assert found.verdict == "same" and found.low < -30 and found.high > 30


def test_an_interval_goes_only_to_the_metric_that_the_counts_give():
    found = Evaluation({"other": 10.0, "accuracy": 50.0}, hits(5, 10))
    assert headline_interval(found, ["other", "accuracy"]) == {"accuracy": interval(found.counts, PERCENT)}
    assert headline_interval(found, ["other"]) == {}


def share_called_better(examples, rate, candidates, trials, gain=0.0, counted=None):
    """Each model hits at random. The best of the candidates is picked and judged on the same examples."""
    random, called = np.random.default_rng(1), 0
    for _ in range(trials):
        start, trained = random.random((examples, 1)) < rate, random.random((candidates, examples, 1)) < rate + gain
        called += compare(start, max(trained, key=np.sum), mean_score, counted or candidates).verdict == "better"
    return called / trials


@pytest.mark.parametrize(("candidates", "trials"), [(1, 400), (20, 100)])
@pytest.mark.parametrize(("examples", "rate"), [(6, 0.5), (20, 0.5), (60, 0.03), (400, 0.01), (400, 0.5)])
def test_noise_is_seldom_called_better(examples, rate, candidates, trials):
    assert share_called_better(examples, rate, candidates, trials) <= 0.05


def test_it_would_be_without_the_correction():
    assert share_called_better(100, 0.5, 20, trials=60, counted=1) > 0.15


@pytest.mark.parametrize(("examples", "rate", "gain"), [(30, 0.2, 0.5), (400, 0.5, 0.1), (400, 0.01, 0.04)])
def test_a_real_gain_is_found(examples, rate, gain):
    assert share_called_better(examples, rate, 20, trials=30, gain=gain) >= 0.9
