"""State that lies outside the model's weights: it must survive a resume, and the monitors."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import burnish
from burnish.data.scenes import write_scenes


def batches(shift=0.0):
    draw = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 3, generator=draw), shift + torch.randn(4, 3, generator=draw)) for _ in range(3)]


def test_a_tensor_that_only_the_optimizer_holds_is_resumed(tmp_path):
    def trained(out, epochs):
        torch.manual_seed(0)
        model, log_scale = nn.Linear(3, 3), torch.zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), log_scale], 0.1)

        def loss(y_hat, y):
            return mse_loss(y_hat * log_scale.exp(), y)

        with burnish.Trainer(model, loss, optimizer, out=out, resume=True, device="cpu") as trainer:
            for _ in range(trainer.epoch, epochs):
                trainer.train_epoch(batches())
        return log_scale.item(), model.weight.tolist()

    trained(tmp_path / "broken", 1)
    assert trained(tmp_path / "broken", 2) == trained(tmp_path / "whole", 2)


def test_a_trainers_plateau_scheduler_and_report_see_only_validation(tmp_path):
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with burnish.Trainer(model, mse_loss, optimizer, scheduler=scheduler, out=tmp_path / "run") as trainer:
        trainer.train_epoch(batches())
        trainer.train_epoch(batches())
        validated = trainer.validate(batches(5))["loss"]
        trainer.validate(batches(50))
    assert scheduler.best == validated
    logged = [line["val_loss"] for line in trainer.run.history if line["kind"] == "validation"]
    assert logged == [pytest.approx(validated)]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(3, 3), None

    def forward(self, x):
        output = self.cell(x, self.state)
        self.state = output.detach()
        return output


def test_monitors_leave_a_recurrent_models_state_alone(tmp_path):
    def trained(monitored):
        torch.manual_seed(0)
        model, settings = Remembering(), {"monitor.enabled": monitored, "monitor.every_steps": 1}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        burnish.fit(model, batches(), mse_loss, optimizer, epochs=2, out=tmp_path / str(monitored), settings=settings)
        return model.cell.weight_hh.tolist()

    assert trained(True) == trained(False)


def test_a_recipe_takes_callbacks(tmp_path):
    class Lines(burnish.Callback):
        def __init__(self):
            self.seen = []

        def on_log(self, line):
            self.seen.append(line)

    lines, scenes = Lines(), write_scenes(tmp_path / "scenes", train=8, val=4, size=32)
    run = burnish.train(scenes, tmp_path / "run", preset="tiny", max_steps=2, callbacks=[lines])
    assert [line["step"] for line in lines.seen] == [line["step"] for line in run.history]
