"""A stopped `fit` or `Trainer` carries on exactly, or refuses."""

import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.errors import InputError
from tests.api.fitting import SCHEDULES, X, Y, fit, loader, network
from tests.engine.toys import SignalAt, assert_same_weights, results

EVERY_STEP = {"train.log_every": 1}


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), y


LOADERS = {
    "augmenting in the main process": lambda: loader(Jittered),
    "augmenting in workers": lambda: loader(Jittered, num_workers=2),
    "its own generator": lambda: loader(generator=torch.Generator().manual_seed(3)),
    "persistent workers": lambda: loader(num_workers=1, persistent_workers=True),
    "no length": lambda: type("Stream", (), {"__iter__": lambda self: iter(loader(Jittered))})(),
}


def noisy_run(out, make_loader, every="step", callbacks=(), **options):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options |= {"scheduler": SCHEDULES[every](optimizer), "scheduler_step": every, "seed": 5, "settings": EVERY_STEP}
    options |= {"val": make_loader(), "epochs": 3, "out": out, "resume": True, "callbacks": callbacks}
    return model, fit(model, make_loader(), nn.CrossEntropyLoss(), optimizer, **options)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_stopped_again_and_again_resumes_exactly(tmp_path, capsys, kind):
    expected, whole = noisy_run(tmp_path / "whole", LOADERS[kind])
    for stop in (SignalAt(1), SignalAt(3, kind="epoch"), SignalAt(5, signal.SIGTERM), SignalAt(6, kind="validation")):
        with pytest.raises(KeyboardInterrupt) as stopped:
            noisy_run(tmp_path / "run", LOADERS[kind], callbacks=[stop])
        assert isinstance(stopped.value, SystemExit) and stopped.value.code == 128 + stop.signum
        del stopped  # its traceback holds the loaders, whose workers are slow to end if left to the collector
    assert "resume=True" in capsys.readouterr().err
    model, run = noisy_run(tmp_path / "run", LOADERS[kind])
    assert_same_weights(model, expected)
    assert results(run) == results(whole)


@pytest.mark.parametrize("options", [{"every": "plateau", "accumulate": 2}, {"every": "epoch", "precision": "fp16"}])
def test_schedulers_accumulation_and_the_loss_scale_resume_exactly(tmp_path, options):
    expected, whole = noisy_run(tmp_path / "whole", loader, **options)
    with pytest.raises(KeyboardInterrupt):
        noisy_run(tmp_path / "run", loader, callbacks=[SignalAt(4)], **options)
    model, run = noisy_run(tmp_path / "run", loader, **options)
    assert_same_weights(model, expected)
    assert results(run) == results(whole)


def test_a_notebook_resumes_with_the_objects_that_it_trained_with(tmp_path):
    expected, model = network(), network()
    for trained, out, stretches in ((expected, "whole", [3]), (model, "run", [2, 3, 3])):
        optimizer = torch.optim.Adam(trained.parameters(), 0.01)
        options = {"scheduler": SCHEDULES["epoch"](optimizer), "seed": 0, "out": tmp_path / out, "resume": True}
        for epochs in stretches:
            fit(trained, loader(), nn.CrossEntropyLoss(), optimizer, epochs=epochs, **options)
    assert_same_weights(model, expected)


def test_a_trainer_resumes_before_validation_and_inside_an_epoch(tmp_path):
    def outer_loop(out, callbacks=()):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        options = {"scheduler": SCHEDULES["plateau"](optimizer), "seed": 0, "settings": EVERY_STEP, "device": "cpu"}
        trainer = burnish.Trainer(
            model, nn.CrossEntropyLoss(), optimizer, out=out, resume=True, callbacks=callbacks, **options
        )
        if trainer.validation_due:
            trainer.validate(loader())
        for _ in range(trainer.epoch, 3):
            trainer.train_epoch(loader(Jittered))
            trainer.validate(loader())
        return model, trainer

    expected, whole = outer_loop(tmp_path / "whole")
    for stop in (SignalAt(3, kind="epoch"), SignalAt(5), SignalAt(6)):
        with pytest.raises(KeyboardInterrupt):
            outer_loop(tmp_path / "run", [stop])
    model, trainer = outer_loop(tmp_path / "run")
    assert_same_weights(model, expected)
    assert results(trainer.run) == results(whole.run)


def test_a_trainer_notices_that_another_has_written_its_run(tmp_path):
    def trainer():
        model = network()
        return burnish.Trainer(
            model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters()), out=tmp_path, resume=True
        )

    first = trainer()
    trainer().train_epoch(loader())
    with pytest.raises(InputError, match="has changed since"):
        first.train_epoch(loader())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.2}, r"optimizer\.group_0\.lr: was 0\.1, is now 0\.2"),
        ({"width": 3}, r"shape of weight: was \[2, 6\], is now \[3, 6\]"),
        ({"x": X[:90]}, "training samples: was 100, is now 90"),
        ({"x": X + 1}, "training content: was"),
        ({"clip": 1.0}, r"train\.clip: was not set, is now 1\.0"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_other_settings_or_data_are_refused_and_the_run_is_untouched(tmp_path, changes, message):
    def run(lr=0.1, width=2, x=X, resume=True, **options):
        model, batches = nn.Linear(6, width), DataLoader(TensorDataset(x, Y[: len(x)]), 50)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        fit(model, batches, nn.CrossEntropyLoss(), optimizer, out=tmp_path, resume=resume, **options)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}

    run()
    before = contents()
    with pytest.raises(InputError, match=message):
        run(**changes)
    assert contents() == before


def test_lazy_layers_sparse_gradients_and_a_loss_with_weights(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, y_hat, y):
            return functional.cross_entropy(self.scale * y_hat, y)

    def run(out, epochs):
        torch.manual_seed(0)
        model, loss = nn.Sequential(nn.Embedding(2, 3, sparse=True), nn.LazyLinear(2)), Scaled()
        optimizer = torch.optim.SGD([*model.parameters(), loss.scale], 0.1, momentum=0.5)
        fit(model, [(Y, Y)], loss, optimizer, epochs=epochs, out=tmp_path / out, resume=True)
        return nn.ModuleList([model, loss])

    run("run", 1)
    assert_same_weights(run("run", 3), run("whole", 3))
