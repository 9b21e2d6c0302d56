"""What a recipe gets without writing it."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from burnish.config.shared import Settings
from burnish.data.order import EpochOrder, OrderedBatches
from burnish.engine.task import Loss, Task
from burnish.hardware import Machine
from burnish.planning.budget import Budget
from burnish.recipes.base import Recipe


class Rows(OrderedBatches):
    order = EpochOrder(3200, 32, 0)

    def load(self, step, start, stop):
        return torch.arange(start, stop)[:, None] * torch.ones(20)


class Regression(Task):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(20, 50), nn.BatchNorm1d(50), nn.Dropout(), nn.Linear(50, 3))

    def count(self, batch):
        return len(batch)

    def forward(self, batch, step):
        return Loss(self.layers(batch).square().sum())


class Simple(Recipe):
    def __init__(self):
        data = SimpleNamespace(val=[SimpleNamespace(image="a.png")] * 100, test=[])
        super().__init__(Settings(recipe="dino", preset="tiny"), data, Machine(torch.device("cpu")))
        self.task, self.batches = Regression(), Rows()

    def evaluate(self, split):
        return SimpleNamespace(metrics={self.metric: 1.0})

    def package(self):
        raise NotImplementedError


def test_the_default_footprint_counts_parameters_and_products():
    size = Simple().footprint()
    assert size.trained == 21 * 50 + 2 * 50 + 51 * 3
    assert size.step_flops == 32 * 2 * (2 * 20 * 50 + 3 * 50 * 3)  # the inputs need no gradient
    assert 4 * (20 + 2 * 50) < size.other_activations < 4 * (20 + 10 * 50)


def test_the_default_plan_stores_its_length_and_the_stage_follows_it():
    recipe = Simple()
    plan = recipe.plan(None)
    (stage,) = recipe.stages()
    assert plan.steps == stage.steps == recipe.settings.train.max_steps == 300
    assert stage.validate_every == recipe.settings.eval.every_steps == 38
    assert stage.validate() == {"knn_top1": 1.0}
    assert [command[0] for command in recipe.next_commands("RUN")] == ["search", "embed"]


def test_the_default_plan_obeys_a_time_budget_once_and_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(Budget, "_timed", lambda _, work: (work(), 1.0)[1])
    recipe = Simple()
    weights, random = deepcopy(recipe.task.state_dict()), torch.get_rng_state()
    plan = recipe.plan(120)
    assert 80 < plan.steps < 100 and plan.seconds == pytest.approx(117, abs=3)
    torch.testing.assert_close(recipe.task.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(p.grad is None for p in recipe.task.parameters())
    assert recipe.plan(20).steps == plan.steps
