"""Real processes and real signals. Each program is forked from a server that has imported torch once."""

import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.checkpoints import read_weights
from burnish.errors import BurnishError, InputError
from burnish.runs import RunFolder
from tests.engine.toys import results, settings_with, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]

STEPS = 120


class Reporter(burnish.Callback):
    """Tells of its first step and that step's save. It waits at the `pause_at`-th, so a fast machine cannot finish."""

    def __init__(self, pipe, pause, pause_at):
        self.pipe, self.pause, self.pause_at, self.steps = pipe, pause, pause_at, 0

    def on_log(self, line):
        if "loss" in line:
            self.steps += 1
            if self.steps == 1:
                self.pipe.send("stepped")
            if self.steps == self.pause_at:
                time.sleep(self.pause)

    def on_checkpoint(self, folder):
        if self.steps == 1:
            self.pipe.send("saved")


def program(out, pipe, workers=0, pause=0, pause_at=1, size_limit=None, recipe=False, every_steps=1):
    import resource

    os.setsid()
    os.dup2(os.open(f"{out}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
    callbacks = [Reporter(pipe, pause, pause_at)]
    torch.manual_seed(0)
    x = torch.randn(80, 64)
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 4))
    loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), 4, shuffle=True, num_workers=workers)
    settings = {"checkpoint.every_steps": every_steps, "checkpoint.keep": 1, "train.log_every": 1}
    options = {"epochs": STEPS // 20, "out": out, "resume": True, "callbacks": callbacks, "settings": settings}
    pipe.send("starting")
    try:
        if recipe:
            train(out, settings_with(train={"workers": workers}), callbacks, dropout=0.3)
        else:
            optimizer = torch.optim.Adam(model.parameters())
            burnish.fit(model, loader, nn.CrossEntropyLoss(), optimizer, device="cpu", **options)
    except (BurnishError, KeyboardInterrupt) as error:
        if isinstance(error, SystemExit):
            raise
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


@pytest.fixture(scope="module")
def start():
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        ["burnish.api.fit", "burnish.api.pipeline", "torch._dynamo", "tensorboard.summary", "pytest"]
    )

    def start(out, until="stepped", **options):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=program, args=(out, sender), kwargs=options)
        process.start()
        started.append((process, receiver))
        sender.close()
        while receiver.poll(120) and receiver.recv() != until:
            continue
        return process

    yield start
    for process, _ in started:
        process.kill()


def exit_code(process):
    process.join(120)
    return process.exitcode


def said(out):
    return out.with_suffix(".txt").read_text()


@pytest.fixture(scope="module")
def assert_finishes_like_an_unbroken_run(start, tmp_path_factory):
    whole = tmp_path_factory.mktemp("kills") / "whole"
    assert exit_code(start(whole, "starting", every_steps=None)) == 0

    def check(out):
        assert exit_code(start(out, "starting", every_steps=None)) == 0, said(out)
        weights = [read_weights(run / "checkpoints" / f"step-{STEPS:06d}") for run in (out, whole)]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        assert results(burnish.Run(out)) == results(burnish.Run(whole))
        assert not list(out.rglob(".partial-*"))

    return check


def test_twenty_kills_lose_nothing(start, tmp_path, assert_finishes_like_an_unbroken_run):
    out, moments = tmp_path / "run", random.Random(0)
    for kill in range(20):
        # Some kills land while it opens the folder, most inside a save, and some after one on however slow a machine.
        process = start(out, ("starting", "stepped", "saved", "stepped")[kill % 4], pause=60, pause_at=5)
        time.sleep(moments.uniform(0, 0.04))
        process.kill()
        assert exit_code(process) == -signal.SIGKILL, said(out)
        assert "damaged" not in said(out)
    assert 5 <= burnish.Run(out).summary["steps"] < STEPS
    assert_finishes_like_an_unbroken_run(out)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_saves_and_exits(start, tmp_path, assert_finishes_like_an_unbroken_run, signum):
    out = tmp_path / "run"
    process = start(out, workers=2, pause=2, every_steps=None)
    os.killpg(process.pid, signum)
    assert exit_code(process) == 128 + signum
    assert "resume=True" in said(out) and "Traceback" not in said(out)
    assert (burnish.Run(out).summary["status"], burnish.Run(out).summary["steps"]) == ("interrupted", 1)
    assert_finishes_like_an_unbroken_run(out)


def test_a_recipes_workers_outlive_a_signal_to_the_group(start, tmp_path):
    out = tmp_path / "run"
    process = start(out, recipe=True, workers=2, pause=2)
    os.killpg(process.pid, signal.SIGTERM)
    assert exit_code(process) == 143
    assert "burnish resume" in said(out) and "Traceback" not in said(out)


def test_a_run_is_locked_while_its_process_lives_and_no_longer(start, tmp_path):
    out = tmp_path / "run"
    process = start(out, workers=1, pause=60)
    with pytest.raises(InputError, match="in use by another process"), RunFolder(out, "fit").attempt(resume=True):
        pass
    process.kill()
    time.sleep(0.5)  # its worker lives on for some seconds
    with RunFolder(out, "fit").attempt(resume=True) as run:
        assert run.summary["status"] == "running"
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def test_a_save_that_does_not_fit_keeps_the_last_checkpoint(start, tmp_path, assert_finishes_like_an_unbroken_run):
    out = tmp_path / "run"
    process = start(out, pause=2)
    process.terminate()
    assert exit_code(process) == 143
    assert exit_code(start(out, "starting", size_limit=100_000)) == 2
    assert "step-000002/model.safetensors: File too large" in said(out)
    assert [folder.name for folder in (out / "checkpoints").iterdir()] == ["step-000001"]
    assert burnish.Run(out).summary["status"] == "failed"
    assert_finishes_like_an_unbroken_run(out)
