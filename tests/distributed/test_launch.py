"""`--devices`, as a real command with real processes."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.distributed import HashStore

import burnish
from burnish.api import launch
from burnish.distributed import faults
from burnish.distributed.group import _name_of_attempt
from burnish.errors import InputError, MachineError
from tests.distributed.trips import logged
from tests.recipes.dino.tiny import write_data

STEPS = 40


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it looks at other processes' sockets")
def test_a_job_on_loopback_outlives_a_kill_and_saves_on_a_signal(tmp_path):
    data, out = write_data(tmp_path), tmp_path / "run"
    words = [data, "--out", out, "--preset", "tiny", "--max-steps", STEPS, "--train.device", "cpu", "--json"]
    words += ["--devices", 2, "--max-restarts", 1, "--checkpoint.every_steps", 2]
    command = [sys.executable, "-m", "burnish", "train", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for((out / "checkpoints" / "step-000002").exists, launcher)
            job = psutil.Process(launcher.pid)
            sockets = [socket for process in (job, *job.children()) for socket in process.net_connections()]
            listening = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
            next(rank for rank in job.children() if rank.environ()["RANK"] == "1").kill()
            wait_for(lambda: "Resuming" in (out / "run.log").read_text(), launcher)
            reached = len(logged(burnish.Run(out)))
            wait_for(lambda: len(logged(burnish.Run(out))) > reached, launcher)
            ranks = job.children()
        finally:
            launcher.send_signal(signal.SIGTERM)
        printed, said = launcher.communicate(timeout=120)

    assert listening == {"127.0.0.1"}
    assert (launcher.returncode, printed) == (143, ""), said
    assert said.count("Rank 1 was killed by SIGKILL") == said.count("Saved step") == 1 and "Traceback" not in said
    assert not any(rank.is_running() for rank in ranks)
    summary = burnish.Run(out).summary
    assert summary["status"] == "interrupted" and (out / "checkpoints" / f"step-{summary['steps']:06d}").is_dir()

    run, alone = burnish.resume(out), burnish.train(data, tmp_path / "alone", preset="tiny", max_steps=STEPS)
    assert logged(run) == pytest.approx(logged(alone), rel=1e-2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows trains in one process")
def test_the_ranks_error_is_the_callers(tmp_path, capfd):
    with pytest.raises(InputError, match="is not a file or a folder"):
        burnish.train(tmp_path / "absent", tmp_path / "run", devices=2, max_restarts=3)
    assert capfd.readouterr().err.count("\n") == 1  # "Checking ...", once


def test_impossible_numbers_of_devices_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="1 or more"):
        burnish.train(tmp_path, tmp_path / "run", devices=0)
    with pytest.raises(MachineError, match=r"GPUs that torch can use|Linux and macOS"):
        burnish.train(tmp_path, tmp_path / "run", devices=4096, settings={"train.device": "cuda"})
    assert not list(tmp_path.iterdir())


def test_a_world_size_without_torchrun_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(MachineError, match=r"with torchrun or with --devices|Linux and macOS"):
        burnish.train(tmp_path, tmp_path / "run")


def test_the_plan_for_256_gpus_needs_none(tmp_path, capsys):
    from burnish.cli import main

    words = [write_data(tmp_path, each=100), "--out", tmp_path / "run", "--preset", "scratch", "--vit.arch", "vit_7b"]
    words += ["--devices", 256, "--parallel.fp8", "--parallel.activation_checkpointing", "full", "--dry-run", "--json"]
    assert main(["train", *map(str, words)]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["ranks"], plan["shard_size"], plan["fits"]) == (256, 8, True)
    assert plan["parameters"]["backbone"] == pytest.approx(6.716e9, rel=1e-3)
    assert 20 * 6.716e9 / 8 < plan["memory_per_rank"] < 80e9
    # Six for each parameter and token of the student, of which drop path spares 30%, and two for the teacher's.
    by_hand = 6.716e9 * plan["batch_size"] * (6 * 0.7 * (2 * 197 + 8 * 37) + 2 * 2 * 197)
    assert by_hand < plan["flops_per_step"] < 1.5 * by_hand
    assert not (tmp_path / "run").exists()


def test_ranks_meet_under_a_new_name_whatever_a_dead_attempt_left():
    store = HashStore()

    def meet():
        with ThreadPoolExecutor(3) as pool:
            return set(pool.map(lambda rank: _name_of_attempt(store, rank, 3), range(3)))

    first = meet()
    store.set("burnish/hello/2", "a rank that died before it was answered")
    second = meet()
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.skipif(sys.platform == "win32", reason="Windows trains in one process")
@pytest.mark.parametrize(
    ("error", "starts", "said"), [("Out of memory.", 1, "^Out of memory"), (None, 3, "^Rank 1 was killed by SIGKILL")]
)
def test_ranks_that_the_launcher_had_to_kill_are_not_the_fault(monkeypatch, error, starts, said):
    started = []

    def ranks_of_which_the_first_is_stuck(request, devices):
        started.append(request)
        if error:
            request.with_name("fault.json").write_text(faults.as_text(MachineError(error)))
        return {1: 2 if error else -signal.SIGKILL, 0: -signal.SIGKILL}

    monkeypatch.setattr(launch, "_run_ranks", ranks_of_which_the_first_is_stuck)
    with pytest.raises(MachineError, match=said):
        launch.launch("train", {}, 2, 2, "cpu")
    assert len(started) == starts


@pytest.mark.skipif(sys.platform == "win32", reason="Windows trains in one process")
def test_a_failed_rank_does_not_wait_for_ever_to_disconnect():
    program = """
import sys, time, types
from burnish.distributed import group
stuck = types.SimpleNamespace(is_initialized=lambda: True, destroy_process_group=lambda: time.sleep(60))
sys.modules["torch"], group._SECONDS_TO_PART = types.SimpleNamespace(distributed=stuck), 1
try:
    with group.failure_noted():
        raise MemoryError
finally:
    group._disconnect()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGALRM
