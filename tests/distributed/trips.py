"""Small runs of the recipes, to be made in one process or by a crew, and compared."""

import importlib
import os
import signal
from unittest.mock import patch

import pytest
import torch

import burnish
from burnish.checkpoints import read_weights
from burnish.engine.step import TrainStep

STEPS = 6
# The batches divide by neither two nor three, and leave a short one at the end of an epoch.
SETTINGS = {
    "classify": {"train.batch_size": 7},
    "dino": {"train.batch_size": 7},
    "refine": {"train.batch_size": 7},
    "segment": {"train.batch_size": 7},
    "seq2seq": {"train.batch_size": 7, "text.max_new_tokens": 8},
    "vljepa": {
        "train.batch_size": 7,
        "x_encoder.lr_multiplier": 0.5,
        "tuning.blends": [],  # sharded weights get neither
        "tuning.correct_hubs": False,
        "predictor.dropout": 0,
        "decoder.enabled": True,
        "decoder.steps": 3,
    },
}


def write_data(recipe, folder):
    return importlib.import_module(f"tests.recipes.{recipe}.tiny").write_data(folder)


def trip(recipe, data, out, settings=None, *, release=False, fault=None, **arguments):
    """`fault` is (rank, step, signal): that rank sends itself the signal as it begins that step."""
    update = TrainStep.__call__

    def update_with_fault(self, batches, step, *rest):
        if fault and fault[:2] == (self.machine.rank, step):
            os.kill(os.getpid(), fault[2])
        return update(self, batches, step, *rest)

    from burnish.api import pipeline

    with (
        patch.object(TrainStep, "__call__", update_with_fault),
        patch.object(pipeline, "_release", pipeline._release if release else lambda *_: None),
    ):
        settings = {**SETTINGS[recipe], "train.device": "cpu", **(settings or {})}
        return burnish.train(
            data, out, recipe=recipe, preset="tiny", settings=settings, **{"max_steps": STEPS} | arguments
        )


def stop_on(rank, step):
    return rank, step, signal.SIGTERM


def logged(run, name="loss"):
    return [line[name] for line in run.history if name in line]


def checkpoint(run, step=None):
    return run.path / "checkpoints" / f"step-{run.summary['last_step'] if step is None else step:06d}"


def assert_same_training(run, reference):
    """To rounding, which grows after the first step: it can tip a ReLU, and Adam magnifies tiny gradients."""
    for name, later in (("loss", 1e-3), ("grad_norm", 1e-2)):
        found, expected = logged(run, name), logged(reference, name)
        assert found[0] == pytest.approx(expected[0], rel=1e-5), (name, found, expected)
        assert found == pytest.approx(expected, rel=later), (name, found, expected)
    weights, expected, start = (read_weights(checkpoint(*at)) for at in ((run,), (reference,), (reference, 0)))
    assert {name: tensor.shape for name, tensor in weights.items()} == {n: t.shape for n, t in expected.items()}
    flat = [torch.cat([some[name].flatten().double() for name in expected]) for some in (weights, expected, start)]
    assert (flat[0] - flat[1]).abs().mean() < 1e-2 * (flat[1] - flat[2]).abs().mean()
    for when in ("before", "last"):
        assert run.summary[when] == pytest.approx(reference.summary[when], rel=1e-3, abs=1e-3), when


def assert_identical(run, reference):
    assert logged(run) == logged(reference)
    torch.testing.assert_close(read_weights(checkpoint(run)), read_weights(checkpoint(reference)), rtol=0, atol=0)
