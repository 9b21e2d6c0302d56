"""What it means for today's code to give what the old code gave."""

import inspect

import pytest
import torch

import burnish
from burnish.checkpoints import read_weights
from tests.compat.using import flags


def train_command(request, out):
    named = ["--recipe", request["recipe"], "--preset", request["preset"], "--max-steps", str(request["max_steps"])]
    return ["train", request["data"], "--out", str(out), *named, *flags(request["settings"])]


def logged(run):
    """Each step's loss and learning rate."""
    lines = burnish.Run(run).history
    return [(line["stage"], line["step"], line["loss"], line["lr"]) for line in lines if "loss" in line]


def last_weights(run):
    return read_weights(run / "checkpoints" / f"step-{burnish.Run(run).summary['steps']:06d}")


def assert_same_training(run, old_run):
    assert burnish.Run(run).summary["status"] == "done"
    assert logged(run) == logged(old_run)
    torch.testing.assert_close(last_weights(run), last_weights(old_run), rtol=0, atol=0)


def assert_includes(new, old, where="the result"):
    """Today's code may add keys, and round differently."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), f"{where} lacks {sorted(old.keys() - new.keys())}"
        for key in old:
            assert_includes(new[key], old[key], f"{where}[{key!r}]")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for number, pair in enumerate(zip(new, old)):
            assert_includes(*pair, f"{where}[{number}]")
    else:
        assert new == (pytest.approx(old, rel=1e-4, abs=1e-5) if isinstance(old, float) else old), where


def assert_takes(function, parameters):
    """Every call that these old parameters allowed is still allowed, and means the same."""
    signature = inspect.signature(function)
    ordered = [each["name"] for each in parameters if each["kind"] != "KEYWORD_ONLY"]
    unnamed = [each["name"] for each in parameters if each["kind"] == "POSITIONAL_ONLY"]
    for given in ([each["name"] for each in parameters], [each["name"] for each in parameters if each["required"]]):
        for by_place in (unnamed, ordered):
            arguments = [name for name in given if name in by_place]
            bound = signature.bind(*arguments, **{name: name for name in given if name not in by_place}).arguments
            assert not [name for name in given if bound.get(name, name) != name], f"the order changed: {signature}"
