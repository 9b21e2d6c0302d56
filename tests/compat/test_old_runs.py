"""Today's code loads, measures, reports on, serves, releases and verifies what the old code wrote."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import burnish
from burnish.cli import main
from tests.compat.comparing import assert_includes, assert_takes
from tests.compat.released import PROGRAM_CASES, RECIPE_CASES, for_each
from tests.compat.using import answers_of_app, findings_of, outputs_of

pytestmark = pytest.mark.slow


@for_each(RECIPE_CASES)
def test_a_release_loads_and_gives_the_old_outputs(old, tmp_path):
    release = shutil.copytree(old.finished / "release", tmp_path / "alone")
    assert_includes(outputs_of(release, old.folder), old.facts["outputs"])
    model = burnish.load(release)
    for name, parameters in old.facts["methods"].items():
        assert_takes(getattr(model, name), parameters)


@for_each(RECIPE_CASES)
def test_the_data_checks_as_it_did(old):
    assert findings_of(old.facts["request"]["data"]) == old.facts["check"]


@for_each(RECIPE_CASES)
def test_a_run_measures_as_it_did(old, tmp_path):
    run, settings = old.copy("finished", tmp_path), {"train.device": "cpu", "train.precision": "fp32"}
    assert_includes(burnish.evaluate(run, old.facts["request"]["data"], settings=settings), old.facts["metrics"])


@for_each(RECIPE_CASES)
def test_each_release_verifies(old, tmp_path):
    for name in old.facts["releases"]:
        assert burnish.verify(old.copy(name, tmp_path)).passed, name


@for_each(RECIPE_CASES)
def test_a_release_with_other_weights_does_not_verify(old, tmp_path):
    release = old.copy("finished/release", tmp_path)
    weights = {name: torch.roll(tensor, 1) for name, tensor in load_file(release / "model.safetensors").items()}
    save_file(weights, release / "model.safetensors", {"format": "pt"})
    assert main(["verify", str(release)]) == 1


@for_each(RECIPE_CASES)
def test_a_run_is_released_again(old, tmp_path):
    assert burnish.export(old.copy("finished", tmp_path), tmp_path / "again").passed
    assert_includes(outputs_of(tmp_path / "again", old.folder), old.facts["outputs"])


@for_each(RECIPE_CASES)
def test_a_checkpoint_is_released_as_it_was(old, tmp_path):
    run, checkpoint = old.copy("finished", tmp_path), old.facts["checkpoint"]
    assert burnish.export(run / checkpoint["path"], tmp_path / "again").passed
    assert_includes(outputs_of(tmp_path / "again", old.folder), checkpoint["outputs"])


@for_each(RECIPE_CASES + PROGRAM_CASES)
def test_reports_are_written(old, tmp_path):
    runs = [old.copy(name, tmp_path) for name in ("finished", *old.facts["stopped"])]
    for run in runs:
        before = (run / "report.html").read_text(encoding="utf-8")
        (run / "report.html").unlink()
        assert main(["report", str(run)]) == 0
        page = (run / "report.html").read_text(encoding="utf-8")
        assert "could not be read" not in page
        assert not [
            part for part in ("<svg", 'class="case"', "Release verified") if part in before and part not in page
        ]
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "comparison.html")]) == 0
    assert all(run.name in (tmp_path / "comparison.html").read_text(encoding="utf-8") for run in runs)


@for_each(RECIPE_CASES + PROGRAM_CASES)
def test_the_app_gives_the_old_answers(old, tmp_path):
    assert_includes(answers_of_app(old.copy("finished", tmp_path), old.folder), old.facts["app"])
