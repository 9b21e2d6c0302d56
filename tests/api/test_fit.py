import copy
import random
import runpy
import signal
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.engine.nested import tensors_in, to_device
from burnish.errors import InputError, MachineError
from tests.engine.toys import SignalAt, assert_same_weights, results, saved_steps

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(100, 6, generator=GENERATOR)
Y = (X[:, 0] > X[:, 1]).long()
EVERY_STEP = {"train.log_every": 1}


def fit(*args, **options):
    return burnish.fit(*args, device="cpu", **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))


def accuracy(y_hat, y):
    return (y_hat.argmax(1) == y).float().mean()


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), y


def loader(dataset=TensorDataset, batch_size=41, **options):
    """41, because (1 / 41) * 41 is not 1 in fp32."""
    return DataLoader(dataset(X, Y), batch_size, shuffle=True, **options)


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


SCHEDULES = {
    "epoch": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5),
    "step": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
}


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


class Recorder(nn.Linear):
    def forward(self, x, *others):
        self.others = others
        return super().forward(x)


@pytest.mark.parametrize(
    ("rest", "model_gets", "mask"),
    [
        ((), (), None),
        ((None,), (), None),
        (("x_mask",), ("x_mask",), None),
        ((None, "y_mask"), (), "y_mask"),
        (("x_mask", None), ("x_mask",), None),
        ((None, None, "extra"), (None, "extra"), None),
        (("x_mask", "y_mask", 1, 2), ("x_mask", 1, 2), "y_mask"),
    ],
)
def test_masks_and_extras_reach_their_places(tmp_path, rest, model_gets, mask):
    model, seen = Recorder(6, 2), []

    def loss(y_hat, y, *third):
        seen.append((model.others, third))
        return y_hat.square().mean()

    def metric(y_hat, y, y_mask):
        return float(y_mask == mask)

    batches = [(X, Y, *rest)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = fit(model, batches, loss, optimizer, val=batches, metrics={"got_mask": metric}, out=tmp_path)
    assert seen == [(model_gets, (mask,) if mask else ())] * 2
    assert run.summary["last"]["got_mask"] == 1


def test_everything_nested_is_moved_and_keeps_its_type():
    pair = namedtuple("Pair", "left right")
    batch = [{"a": (X, [Y]), "text": "kept"}, pair(X, None)]
    moved = to_device(batch, torch.device("meta"))
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta"] * 3
    assert (type(moved[1]), moved[0]["text"], batch[0]["a"][0].device.type) == (pair, "kept", "cpu")


@pytest.mark.parametrize("own_loss", [False, True])
def test_dict_batches_train_a_hugging_face_model_with_tied_weights(tmp_path, own_loss):
    from transformers import BatchEncoding, T5Config, T5ForConditionalGeneration

    def token_loss(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    tokens = torch.randint(20, (4, 5), generator=GENERATOR)
    batches = [BatchEncoding({"input_ids": tokens, "labels": tokens.flip(1)})]
    expected, optimizer = build()
    for _ in range(2):
        expected.train()(**batches[0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for epochs in (1, 2):
        model, optimizer = build()
        loss, metrics = token_loss if own_loss else None, {"tokens": token_loss}
        run = fit(
            model, batches, loss, optimizer, val=batches, metrics=metrics, epochs=epochs, out=tmp_path, resume=True
        )
    assert_same_weights(model, expected)
    assert run.summary["last"]["tokens"] == pytest.approx(run.summary["last"]["loss"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_loader": [X]}, "gave a Tensor. A batch must be"),
        ({"train_loader": [(X,)]}, "tuple of length 1"),
        ({"train_loader": [(X, Y, X)]}, "gives the model 2 arguments"),
        ({"train_loader": [(X, Y, None, Y)]}, "has a y_mask, and the loss takes none"),
        ({"train_loader": [{"pixels": X, "labels": Y}]}, r"has \['pixels', 'labels'\]"),
        ({"train_loader": [{"input": X}]}, "no target"),
        ({"train_loader": []}, "gave no batch"),
        ({"train_loader": TensorDataset(X, Y)}, "Wrap it"),
        ({"train_loader": iter([(X, Y)]), "epochs": 2}, "empty after the first epoch"),
        ({"val": []}, "validation loader gave no batch"),
        ({"loss": nn.CrossEntropyLoss}, "must be a function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number.*\(100,\)"),
        ({"loss": lambda y_hat, y: y_hat.detach().mean()}, "no gradient"),
        ({"loss": None}, 'no "loss"'),
        ({"metrics": {"loss": accuracy}}, "cannot be called"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's parameters"),
        ({"patience": 2}, "Pass val"),
        ({"val": [(X, Y)], "best_by": "f1"}, "Choose one of: loss"),
        ({"accumulate": 0}, "accumulate"),
        ({"settings": {"checkpoint.kep": 1}}, r"checkpoint\.keep"),
    ],
)
def test_mistakes_get_a_clear_error(tmp_path, changes, message):
    model = network()
    arguments = {
        "train_loader": [(X, Y)],
        "loss": functional.cross_entropy,
        "optimizer": torch.optim.SGD(model.parameters()),
    }
    with pytest.raises(InputError, match=message):
        fit(model, out=tmp_path, **arguments | changes)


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
    for stop in (SignalAt(3, kind="epoch"), SignalAt(5)):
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


def test_running_out_of_memory_says_what_to_change(tmp_path):
    def loss(y_hat, y):
        return torch.empty(1 << 50)

    model = network()
    with pytest.raises(MachineError, match=r"batch of 41\. Give the loader a batch size of 21 and pass accumulate=2"):
        fit(model, loader(), loss, torch.optim.SGD(model.parameters()), out=tmp_path)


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
            heard.append(run.summary["steps"])

    model = network()
    run = fit(
        model,
        loader(),
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters()),
        out=tmp_path,
        callbacks=[Listener()],
    )
    assert heard == ["SGD", "step-000000", *run.history, "step-000003", 3]
    assert "epoch 1/1: loss" in (tmp_path / "run.log").read_text()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_example_learns_and_raises_no_finding(tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fit_spirals.py"))["main"](str(tmp_path))
    summary = burnish.Run(tmp_path).summary
    assert summary["last"]["accuracy"] > 0.95 and summary["findings"] == []
