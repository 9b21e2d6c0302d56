import math
import os
import time

import numpy as np
import pytest

from burnish import console, files
from burnish.errors import Diverged, InputError, Interrupted, MachineError
from burnish.runs import Run, RunFolder, is_run

CONFIG = {"seed": 0, "train": {"lr": 3e-5, "betas": (0.9, 0.99), "epochs": None}, "model": "río"}


def begun(out):
    with RunFolder(out, "dino").attempt(resume=False) as run:
        run.begin(CONFIG, {"train rows": 10})
    return run


def test_a_run_reads_back_as_it_was_written(tmp_path):
    with RunFolder(tmp_path / "a" / "run", "dino").attempt(resume=False) as run:
        console.say("said before the run began")
        run.begin(CONFIG, {})
        assert run.is_new and run.summary["status"] == "running"
        run.log({"step": np.int64(1), "loss": math.nan})
    read = Run(tmp_path / "a" / "run")
    assert read.config == {"seed": 0, "train": {"lr": 3e-5, "betas": [0.9, 0.99], "epochs": None}, "model": "río"}
    assert (read.summary["status"], read.history) == ("done", [{"step": 1, "loss": None}])
    assert "said before the run began" in (read.path / "run.log").read_text()


@pytest.mark.parametrize(
    ("error", "status"), [(Interrupted(), "interrupted"), (Diverged("no"), "diverged"), (KeyError("x"), "failed")]
)
def test_the_ending_becomes_the_status(tmp_path, error, status):
    with pytest.raises(type(error)), RunFolder(tmp_path, "dino").attempt(resume=False) as run:
        run.begin({}, {})
        raise error
    assert run.summary["status"] == status
    with RunFolder(tmp_path, "dino").attempt(resume=True) as run:
        run.begin({}, {})
    assert run.summary["status"] == "done" and "error" not in run.summary


def test_a_run_that_never_began_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError), RunFolder(tmp_path / "a" / "run", "dino").attempt(resume=True):
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml", "summary.json"])
def test_other_peoples_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out, message in ((tmp_path, "is not empty"), (tmp_path / name, "is a file")):
        with pytest.raises(InputError, match=message), RunFolder(out, "dino").attempt(resume=True):
            pass
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


def test_a_kill_before_the_summary_needs_no_cleaning(tmp_path):
    begun(tmp_path)
    (tmp_path / ".burnish-lock").touch()
    (tmp_path / "summary.json").rename(files.partial_name(tmp_path / "summary.json"))
    assert not is_run(tmp_path)
    assert begun(tmp_path).is_new and not list(tmp_path.glob(f"{files.PARTIAL}*"))


@pytest.mark.parametrize(
    ("recipe", "resume", "message"),
    [("dino", False, "already holds a run"), ("refine", True, "was dino, is now refine")],
)
def test_another_run_is_never_overwritten(tmp_path, recipe, resume, message):
    before = begun(tmp_path).summary
    with pytest.raises(InputError, match=message), RunFolder(tmp_path, recipe).attempt(resume=resume):
        pass
    assert Run(tmp_path).summary == before


def test_changes_are_listed_with_their_old_and_new_values(tmp_path):
    begun(tmp_path)
    with RunFolder(tmp_path, "dino").attempt(resume=True) as run:
        run.refuse_changes({"train.betas": (0.9, 0.99)}, {})
        with pytest.raises(InputError) as refusal:
            run.refuse_changes({"seed": 0, "train": {"lr": 0.1, "epochs": 2}}, {"train rows": 20})
    assert str(refusal.value).splitlines()[1:-1] == [
        "  train.lr: was 3e-05, is now 0.1",
        "  train.epochs: was not set, is now 2",
        "  train rows: was 10, is now 20",
    ]


def test_a_second_writer_is_refused(tmp_path):
    with RunFolder(tmp_path, "dino").attempt(resume=True) as run:
        run.begin({}, {})
        with pytest.raises(InputError, match="in use"), RunFolder(tmp_path, "dino").attempt(resume=True):
            pass
        assert run.summary["status"] == "running"


def test_seconds_add_up_over_sittings(tmp_path):
    files.write_json(tmp_path / "summary.json", begun(tmp_path).summary | {"seconds": 1000})
    started = time.monotonic()
    with RunFolder(tmp_path, "dino").attempt(resume=True) as run:
        assert 1000 <= run.seconds() <= 1000 + time.monotonic() - started


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    files.write_json(tmp_path / "summary.json", begun(tmp_path).summary | {"format": 99})
    with pytest.raises(InputError, match="newer burnish"), RunFolder(tmp_path, "dino").attempt(resume=True):
        pass


@pytest.mark.parametrize("inner", ["", "run"])
def test_a_read_only_folder_is_refused_at_once(tmp_path, inner):
    tmp_path.chmod(0o555)
    try:
        if os.access(tmp_path, os.W_OK):
            pytest.skip("permissions do not bind this user")
        with (
            pytest.raises(MachineError, match="Permission denied"),
            RunFolder(tmp_path / inner, "dino").attempt(resume=True),
        ):
            pass
    finally:
        tmp_path.chmod(0o755)
