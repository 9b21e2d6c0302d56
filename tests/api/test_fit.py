"""What `fit` and `Trainer` compute and report."""

import copy
import runpy
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import burnish
from tests.api.fitting import SCHEDULES, X, Y, fit, loader, network
from tests.engine.toys import assert_same_weights, saved_steps


def plain_loop(model, train, val, optimizer, scheduler=None, every="epoch", clip=None, epochs=3):
    for _ in range(epochs):
        model.train()
        for x, y in train:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = functional.cross_entropy(model(x), y)
                loss.backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                return loss

            optimizer.step(closure)
            if scheduler and every == "step":
                scheduler.step()
        model.eval()
        with torch.no_grad():
            val_loss = sum(float(functional.cross_entropy(model(x), y)) * len(y) for x, y in val) / len(Y)
        if scheduler and every != "step":
            scheduler.step(*[val_loss] * (every == "plateau"))


@pytest.mark.parametrize(
    ("make_optimizer", "every", "clip"),
    [
        (lambda params: torch.optim.SGD(params, 0.1, momentum=0.9), "epoch", None),
        (lambda params: torch.optim.AdamW(params, 0.01), "step", 0.3),
        (lambda params: torch.optim.RMSprop(params, 0.01), "plateau", None),
        (lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3), "epoch", None),
    ],
    ids=["SGD", "AdamW", "RMSprop", "L-BFGS"],
)
@pytest.mark.parametrize("own_outer_loop", [False, True], ids=["fit", "Trainer"])
def test_it_equals_a_plain_loop_bit_for_bit(tmp_path, make_optimizer, every, clip, own_outer_loop):
    expected, model = network(), network()
    optimizer = make_optimizer(expected.parameters())
    torch.manual_seed(7)
    plain_loop(expected, loader(), loader(), optimizer, SCHEDULES[every](optimizer), every, clip)

    optimizer = make_optimizer(model.parameters())
    options = {"scheduler": SCHEDULES[every](optimizer), "scheduler_step": every, "clip": clip, "seed": 7}
    options |= {"out": tmp_path, "settings": {"monitor.every_steps": 2}}
    if own_outer_loop:
        trainer = burnish.Trainer(model, nn.CrossEntropyLoss(), optimizer, device="cpu", **options)
        for _ in range(3):
            trainer.train_epoch(loader())
            trainer.validate(loader())
    else:
        fit(model, loader(), nn.CrossEntropyLoss(), optimizer, val=loader(), epochs=3, **options)
    assert_same_weights(model, expected)
    saved = load_file(tmp_path / "checkpoints" / "step-000009" / "model.safetensors")
    torch.testing.assert_close(saved, dict(expected.state_dict()), rtol=0, atol=0)


def test_means_are_weighted_by_samples(tmp_path):
    model = nn.Linear(1, 1)
    batches = [(torch.zeros(8, 1), torch.zeros(8)), (torch.zeros(1, 1), torch.ones(1))]
    optimizer, metrics = torch.optim.SGD(model.parameters(), 0.1), {"size": lambda y_hat, y: len(y)}
    trainer = burnish.Trainer(model, lambda y_hat, y: (0 * y_hat + y).mean(), optimizer, metrics=metrics, out=tmp_path)
    assert trainer.train_epoch(batches) == pytest.approx(1 / 9)
    assert trainer.validate(iter(batches)) == pytest.approx({"loss": 1 / 9, "size": 65 / 9})
    assert trainer.run.summary["last"]["loss"] == pytest.approx(1 / 9)


def test_accumulating_uneven_batches_equals_one_large_batch(tmp_path):
    whole = nn.Linear(6, 2)
    split = copy.deepcopy(whole)
    for model, size, accumulate in ((whole, 60, 1), (split, 15, 4)):
        batches = DataLoader(TensorDataset(X, Y), size)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        run = fit(model, batches, nn.CrossEntropyLoss(), optimizer, accumulate=accumulate, out=tmp_path / str(size))
        assert run.summary["steps"] == 2
    assert_same_weights(split, whole, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_equals_a_plain_loop_with_autocast_and_a_scaler(tmp_path, precision):
    expected, model = network(), network()
    optimizer, scaler = (
        torch.optim.SGD(expected.parameters(), 0.1),
        torch.amp.GradScaler("cpu", enabled=precision == "fp16"),
    )
    torch.manual_seed(1)
    for x, y in loader():
        with torch.autocast("cpu", {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]):
            loss = functional.cross_entropy(expected(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fit(model, loader(), functional.cross_entropy, optimizer, precision=precision, clip=0.1, seed=1, out=tmp_path)
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()), rtol=0, atol=0)
    assert not torch.equal(model[0].weight, network()[0].weight)


def test_early_stopping_keeps_the_best_and_can_restore_it(tmp_path):
    model, scores = network(), iter([1, 3, 2, 3, 9])
    options = {"metrics": {"score": lambda y_hat, y: next(scores)}, "best_by": "score", "patience": 2, "epochs": 9}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = fit(
        model, loader(), nn.CrossEntropyLoss(), optimizer, val=[(X, Y)], restore_best=True, out=tmp_path, **options
    )
    assert [run.summary[key] for key in ("epochs", "stopped_early", "best_step", "status")] == [4, True, 6, "done"]
    assert saved_steps(run) == [6, 12]
    best = load_file(tmp_path / "checkpoints" / "step-000006" / "model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), best, rtol=0, atol=0)


def test_callbacks_hear_all_that_is_stored(tmp_path):
    heard = []

    class Listener(burnish.Callback):
        def on_start(self, run):
            heard.append(run.config["optimizer"]["class"])

        def on_log(self, line):
            heard.append(line)

        def on_checkpoint(self, folder):
            heard.append(folder.name)

        def on_end(self, run):
            heard.append((run.summary["status"], run.summary["epochs"], (run.path / "report.html").exists()))

    model = network()
    run = fit(
        model,
        loader(),
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters()),
        out=tmp_path,
        callbacks=[Listener()],
    )
    assert heard == ["SGD", "step-000000", *run.history, "step-000003", ("done", 1, True)]
    assert "epoch 1/1: loss" in (tmp_path / "run.log").read_text()


@pytest.mark.skipif(not hasattr(signal, "SIGCHLD"), reason="needs POSIX signals")
def test_threads_and_signal_handlers_change_only_while_it_trains(tmp_path, monkeypatch):
    def process_state():
        return [torch.get_num_threads(), *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD))]

    class Watcher(burnish.Callback):
        def on_log(self, line):
            during.append(process_state())

    monkeypatch.setattr("burnish.process.within_quota", lambda threads: threads + 1)
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    model, before, during = network(), process_state(), []
    optimizer = torch.optim.SGD(model.parameters())
    fit(model, loader(num_workers=1), nn.CrossEntropyLoss(), optimizer, out=tmp_path, callbacks=[Watcher()])
    assert all(now != earlier for now, earlier in zip(during[0][:3], before))
    assert process_state() == before


def test_the_example_learns_and_raises_no_finding(tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fit_spirals.py"))["main"](str(tmp_path))
    summary = burnish.Run(tmp_path).summary
    assert summary["last"]["accuracy"] > 0.95 and summary["findings"] == []
