"""Today's code carries an old run on to the very weights and losses that the old code reached."""

import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish.cli import main
from tests.compat.comparing import assert_includes, assert_same_training, train_command
from tests.compat.released import PROGRAM_CASES, RECIPE_CASES, for_each
from tests.compat.using import outputs_of, own_program

pytestmark = pytest.mark.slow


def results(run, *keys):
    summary = burnish.Run(run).summary
    return {key: summary[key] for key in keys}


def assert_same_outcome(run, old):
    assert_same_training(run, old.finished)
    keys = "metric", "before", "after", "last", "released_step", "verified"
    assert_includes(results(run, *keys), results(old.finished, *keys))
    assert_includes(outputs_of(run, old.folder), old.facts["outputs"])


@for_each(RECIPE_CASES)
def test_resume_carries_on_beside_the_old_cache(old, tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(old.copy("cache", tmp_path)))
    for name in old.facts["stopped"]:
        assert_same_outcome(burnish.resume(old.copy(name, tmp_path)).path, old)


@for_each(RECIPE_CASES)
def test_the_same_command_carries_on(old, tmp_path):
    for name in old.facts["stopped"]:
        run = old.copy(name, tmp_path)
        log = (run / "metrics.jsonl").read_bytes()
        assert main(train_command(old.facts["request"], run)) == 0
        assert (run / "metrics.jsonl").read_bytes().startswith(log), "it started again"
        assert_same_outcome(run, old)


@for_each(RECIPE_CASES)
def test_a_finished_run_is_left_as_it_is(old, tmp_path):
    def contents(run):
        return {path.relative_to(run): path.read_bytes() for path in run.rglob("*") if path.is_file()}

    run = old.copy("finished", tmp_path)
    assert main(train_command(old.facts["request"], run)) == main(["resume", str(run)]) == 0
    assert contents(run) == contents(old.finished)


@for_each(RECIPE_CASES)
def test_a_changed_request_is_still_refused(old, tmp_path, capsys):
    run = old.copy(old.facts["stopped"][0], tmp_path)
    assert main([*train_command(old.facts["request"], run), "--train.lr", "0.123"]) == 2
    assert "train.lr" in capsys.readouterr().err


@for_each(PROGRAM_CASES)
def test_the_same_program_carries_on(old, tmp_path):
    for name in [*old.facts["stopped"], "finished"]:
        run = old.copy(name, tmp_path)
        log = (run / "metrics.jsonl").read_bytes()
        weights = own_program(old.case, run)
        assert (run / "metrics.jsonl").read_bytes().startswith(log), "it started again"
        torch.testing.assert_close(dict(weights), load_file(old.folder / "final.safetensors"), rtol=0, atol=0)
        assert_same_training(run, old.finished)
        keys = "last", "best_step", "epochs"
        assert_includes(results(run, *keys), results(old.finished, *keys))
