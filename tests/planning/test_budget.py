import time

import pytest
import torch

from burnish.hardware import Machine
from burnish.planning import budget as module
from burnish.planning.budget import Budget, SampleSize, StageCost

TRAINED = SampleSize("images are trained on", None, most=10_000, fewest=50)
MEASURED = SampleSize("images are measured", None, most=10_000, fewest=50, held_out=True)


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it. The machine does one FLOP a second."""
    now = [0.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    monkeypatch.setattr(module, "matrix_rate", lambda _: 1.0)
    return now


def budget_of(seconds):
    return Budget(Machine(torch.device("cpu")), seconds, efficiency=1, fixed_seconds=10)


def test_without_a_time_budget_nothing_is_timed_or_lowered(clock):
    budget = budget_of(None)
    budget.calibrate(pytest.fail, 1)
    assert budget.fit_examples(lambda *counts: sum(counts), TRAINED, MEASURED, share=0.1) == [10_000, 10_000]
    assert budget.fit_steps(StageCost(2, 100, every_steps=10), None, 50) == 50
    plan = budget.plan({}, 50)
    assert (plan.seconds, plan.notes) == (10 + 20_000 + 100 + 4 * 100, [])


def test_examples_take_their_share_and_steps_the_rest(clock):
    budget = budget_of(10_010)
    trained, measured = budget.fit_examples(lambda *counts: sum(counts), TRAINED, MEASURED, share=0.4)
    assert 3400 < trained + measured <= 4000 and trained < measured
    steps = budget.fit_steps(StageCost(10, 100), None, 5000)
    plan = budget.plan({}, steps)
    assert plan.seconds == 10 + trained + measured + 10 * steps + 7 * 100
    assert 9800 < plan.seconds <= 10_010
    assert f"{trained:,} of 10,000 images are trained on" in plan.notes[0] and f"{steps} of 5,000" in plan.notes[1]


def test_examples_may_pass_their_share_where_training_leaves_room(clock):
    assert budget_of(11_010).fit_examples(float, MEASURED, share=0.1, training=1000) == [10_000]


def test_what_is_chosen_is_kept_and_the_overrun_is_told(clock):
    budget = budget_of(20)
    assert budget.fit_examples(lambda *counts: sum(counts), SampleSize("", 700, 900, 5), MEASURED) == [700, 50]
    assert budget.fit_steps(StageCost(1, 0), 300, 500) == 300
    assert "will be exceeded" in budget.plan({}, 300).notes[-1]


def test_a_timing_sets_the_rate_and_its_time_is_gone(clock):
    def work():
        clock[0] += 0.25 if clock[0] else 1.5  # the first try sets up

    budget = budget_of(112)
    budget.calibrate(work, flops=1100)
    assert budget.left() == pytest.approx(100 * 4000)


@pytest.mark.parametrize(
    ("cost", "every"),
    [
        (StageCost(1, 50), 125),
        (StageCost(1, 50, validation_share=0.1), 334),
        (StageCost(1, 50, most_validations=5, multiple_of=90), 270),
        (StageCost(1, 50, every_steps=7), 7),
    ],
)
def test_validations_are_spaced(cost, every):
    assert cost.validate_every(1000) == every
