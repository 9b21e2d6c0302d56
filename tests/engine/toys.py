"""A small task and its data, for tests of the loop."""

import os
import signal

import torch
from torch import nn

from burnish.api.pipeline import open_training, train_stage
from burnish.config.shared import Settings
from burnish.data.order import EpochOrder, OrderedBatches
from burnish.engine.callbacks import Callback
from burnish.engine.stage import Stage
from burnish.engine.task import Loss, Probe, Task
from burnish.hardware import Machine
from burnish.runs import RunFolder

CPU = Machine(torch.device("cpu"))


class Rows(OrderedBatches):
    """23 samples, each with a mask that keeps one to three of its targets."""

    def __init__(self, batch_size=6, poisoned=()):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(23, 5, generator=generator)
        self.y = self.x[:, :3].sin()
        self.mask = torch.arange(3) <= torch.randint(3, (23, 1), generator=generator)
        self.order, self.poisoned = EpochOrder(23, batch_size, seed=0), poisoned

    def load(self, step, start, stop):
        rows = torch.from_numpy(self.order.indices(step)[start:stop])
        x = self.x[rows] * (torch.nan if step in self.poisoned else 1)
        return {"x": x, "y": self.y[rows], "mask": self.mask[rows]}


class Regression(Task):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3))
        self.register_buffer("running_mean", torch.zeros(5))

    def count(self, batch):
        return int(batch["mask"].sum())

    def prepare(self, micro_batches, step):
        self.running_mean.lerp_(torch.cat([batch["x"] for batch in micro_batches]).mean(0), 0.1)

    def forward(self, batch, step):
        errors = (self.net(batch["x"]).float() - batch["y"])[batch["mask"]]
        return Loss(errors.square().sum(), {"error": errors.detach().abs().mean()})

    def probe(self, batch):
        output = self.net(batch["x"])
        return Probe(embeddings=output, prediction=output[0], target=batch["y"][0])


def settings_with(**sections):
    sections["train"] = {"lr": 0.01, "log_every": 1} | sections.get("train", {})
    return Settings(recipe="toy", preset="tiny", **sections)


def make_stage(settings, name="main", steps=10, task=Regression, rows=None, scores=None, **options):
    task, rows = task(**options), rows or Rows()

    def validate():
        torch.rand(1)
        error = (task.net(rows.x.to(task.running_mean.device)).cpu() - rows.y).square().mean()
        return {"score": next(scores) if scores else -float(error)}

    return Stage(name, task, rows, steps, settings.train, validate, "score")


def train(out, settings=None, callbacks=(), machine=CPU, **options):
    """Start or resume a one-stage run."""
    settings = settings or settings_with()
    torch.manual_seed(0)
    stage = make_stage(settings, **options)
    with RunFolder(out, "toy").attempt(resume=True) as run:
        run.begin(settings.model_dump(), {})
        with open_training(run, settings, callbacks) as checkpoints:
            return run, stage.task, train_stage(stage, checkpoints, machine, settings)


class SignalAt(Callback):
    def __init__(self, step, signum=signal.SIGINT, kind="training"):
        self.step, self.signum, self.kind = step, signum, kind

    def on_log(self, line):
        if (line["step"], line["kind"]) == (self.step, self.kind):
            os.kill(os.getpid(), self.signum)


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **(tolerance or {"rtol": 0, "atol": 0}))


def results(run):
    """The history without what depends on the clock."""
    kept = ("kind", "step", "stage", "epoch", "loss", "grad_norm", "lr", "epoch_loss", "val_score", "val_loss")
    return [{key: line[key] for key in kept if key in line} for line in run.history if line["kind"] != "layers"]


def saved_steps(run):
    return sorted(int(folder.name[5:]) for folder in (run.path / "checkpoints").glob("step-*"))
