"""The promises that hold for each recipe in the table, present and future."""

import importlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import burnish
from burnish.checkpoints import read_weights
from burnish.cli import main
from burnish.config.recipes import RECIPES
from burnish.errors import CheckFailed, InputError, Interrupted
from burnish.files import sha256
from burnish.runs import RunFolder
from burnish.runs.commands import command_line

STEPS = 7


@pytest.fixture(scope="module", params=RECIPES)
def trip(request, tmp_path_factory):
    """The arguments of a small run with dropout, and that run, unbroken."""
    tiny = importlib.import_module(f"tests.recipes.{request.param}.tiny")
    folder = tmp_path_factory.mktemp(request.param)
    arguments = {
        "data": tiny.write_data(folder),
        "recipe": request.param,
        "preset": "tiny",
        "max_steps": STEPS,
        "settings": {**tiny.NOISY, "train.workers": 0},
    }
    return arguments, burnish.train(out=folder / "run", **arguments)


def losses(run):
    return [(line["step"], line["loss"]) for line in run.history if "loss" in line]


def last_weights(run):
    return read_weights(run.path / "checkpoints" / f"step-{run.summary['steps']:06d}")


def test_the_pipeline_ends_in_a_verified_release(trip):
    _, run = trip
    summary = run.summary
    assert (summary["status"], summary["verified"]) == ("done", True)
    assert {summary["verdict"], summary["last_verdict"]} <= {"better", "same", "worse"}
    assert [step for step, _ in losses(run)] == list(range(1, summary["steps"] + 1))
    assert not [path for path in run.path.rglob("*") if path.suffix in (".pt", ".pth", ".bin", ".pkl")]
    assert burnish.verify(run.path).passed  # this also fails where shipped_hashes.txt lacks a file that is shipped


def test_a_checkpoint_needs_no_data_and_other_weights_fail_on_validation_examples(trip, tmp_path):
    run = burnish.Run(shutil.copytree(trip[1].path, tmp_path / "run"))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(str(trip[0]["data"]), str(tmp_path / "gone")))
    last = run.path / "checkpoints" / f"step-{run.summary['last_step']:06d}"
    assert not burnish.export(last, tmp_path / "right").not_checked

    torch.manual_seed(0)
    file, checksums = last / "model.safetensors", json.loads((last / "checksums.json").read_text())
    weights = load_file(file)
    save_file({key: w + 0.2 * torch.randn_like(w) if w.ndim == 2 else w.clone() for key, w in weights.items()}, file)
    checksums["sha256"][file.name] = sha256(file)
    (last / "checksums.json").write_text(json.dumps(checksums))
    with pytest.raises(CheckFailed, match=r"first check that failed: .*, validation examples"):
        burnish.export(last, tmp_path / "wrong")


@pytest.mark.slow
def test_a_lost_first_checkpoint_and_its_recorded_outputs_come_back_as_they_were(trip, tmp_path):
    run = shutil.copytree(trip[1].path, tmp_path / "run")
    first, outputs = "checkpoints/step-000000", "evaluations/outputs-step-000000.safetensors"
    for lost in (first, "release"):
        shutil.rmtree(run / lost)
    (run / outputs).unlink()
    assert burnish.resume(run).summary["after"] == trip[1].summary["after"]
    torch.testing.assert_close(read_weights(run / first), read_weights(trip[1].path / first), rtol=0, atol=0)
    torch.testing.assert_close(load_file(run / outputs), load_file(trip[1].path / outputs))


def test_the_suggested_commands_work_as_pasted(trip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = burnish.Run(shutil.copytree(trip[1].path, tmp_path / "my run"))
    assert run.summary["next_commands"]
    for words in run.summary["next_commands"]:
        assert main(shlex.split(command_line(words, run.path, relative=True))[1:]) == 0


def test_the_report_shows_the_models_work(trip):
    page = (trip[1].path / "report.html").read_text(encoding="utf-8")
    assert "Release verified" in page and 'class="case"' in page and "could not be read" not in page


def test_a_release_names_no_path_of_this_machine(trip):
    _, run = trip
    for path in (run.path / "release").glob("*"):
        if path.suffix in (".json", ".md"):
            assert str(run.path.parents[1]) not in path.read_text(encoding="utf-8"), path.name


def test_a_run_stopped_twice_and_moved_equals_an_unbroken_one(trip, tmp_path, monkeypatch):
    arguments, whole = trip
    stops, log = {2, whole.summary["steps"] - 2}, RunFolder.log

    def log_then_stop(run, line):
        log(run, line)
        if "loss" in line and line["step"] in stops:
            stops.remove(line["step"])
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(RunFolder, "log", log_then_stop)
    with_workers = {**arguments, "settings": {**arguments["settings"], "train.workers": 2}}
    for attempt in (arguments, with_workers):
        with pytest.raises(Interrupted) as stop:
            burnish.train(out=tmp_path / "run", **attempt)
        assert stop.value.exit_code == 143
        assert burnish.Run(tmp_path / "run").summary["status"] == "interrupted"
    resumed = burnish.resume((tmp_path / "run").rename(tmp_path / "moved"), settings={"train.workers": 0})

    assert losses(resumed) == losses(whole)
    torch.testing.assert_close(last_weights(resumed), last_weights(whole), rtol=0, atol=0)
    for key in ("before", "after", "last", "released_step"):
        assert resumed.summary[key] == whole.summary[key]


def test_a_finished_run_is_never_overwritten(trip):
    arguments, run = trip

    def contents():
        return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}

    before = contents()
    assert burnish.train(out=run.path, **arguments).summary == run.summary
    with pytest.raises(InputError, match=rf"train.max_steps: was {STEPS}, is now 9"):
        burnish.train(out=run.path, **{**arguments, "max_steps": 9})
    assert contents() == before


@pytest.mark.slow
def test_the_cards_snippet_runs_offline_without_burnish(trip, tmp_path):
    release = trip[1].path / "release"
    snippet = re.search(r"```python\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    Image.new("P", (641, 377), 3).save(tmp_path / "photo.jpg", "PNG")
    program = "import sys; sys.modules['burnish'] = None\n" + snippet.replace('path = "."', f"path = {str(release)!r}")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
