import gc
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import burnish
import burnish.report
from burnish.cli import main
from burnish.errors import Diverged, Interrupted
from tests.engine.toys import SignalAt
from tests.report.written import FINISHED, Page, write_run

BATCHES = [(rows, rows.sum(1, keepdim=True)) for rows in torch.linspace(-1, 1, 48).view(3, 4, 4)]


def pieces():
    model = nn.Linear(4, 1)
    return model, nn.functional.mse_loss, torch.optim.SGD(model.parameters(), 0.1)


def fit(out, batches=BATCHES, **options):
    model, loss, optimizer = pieces()
    settings = {"train.log_every": 1}
    return burnish.fit(model, batches, loss, optimizer, epochs=3, out=out, device="cpu", settings=settings, **options)


def report_in(folder):
    return Page((folder / "report.html").read_text(encoding="utf-8")).text


def test_each_sitting_leaves_its_report(tmp_path):
    with pytest.raises(Interrupted):
        fit(tmp_path, val=BATCHES, callbacks=[SignalAt(4)])
    assert "Interrupted at step 4" in report_in(tmp_path)
    fit(tmp_path, val=BATCHES, resume=True)
    for expected in ("Trained for 9 steps", "Best, step 9", "Gradient norm", "replayed", torch.__version__):
        assert expected in report_in(tmp_path)


def test_a_run_that_diverged_says_why(tmp_path):
    with pytest.raises(Diverged):
        fit(tmp_path, [(x * torch.nan, y) for x, y in BATCHES])
    assert "Diverged at step 5" in report_in(tmp_path) and "The batch itself holds NaN" in report_in(tmp_path)


def test_a_failure_to_draw_costs_only_the_report(tmp_path, monkeypatch, capsys):
    with pytest.raises(Interrupted):
        fit(tmp_path, callbacks=[SignalAt(2)])
    monkeypatch.setattr(burnish.report, "run_page", lambda run: 1 / 0)
    assert fit(tmp_path, resume=True).summary["status"] == "done"
    assert "report.html was not written" in capsys.readouterr().err and not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("closed", [True, False])
def test_a_trainer_draws_seldom_and_is_up_to_date_in_the_end(tmp_path, monkeypatch, closed):
    monkeypatch.setattr("burnish.api.report._TIME_SHARE", 1e-9)
    trainer = burnish.Trainer(*pieces(), out=tmp_path, device="cpu")
    for _ in range(4):
        trainer.train_epoch(BATCHES)
    assert "12 steps" not in report_in(tmp_path)
    if closed:
        trainer.close()
    else:
        del trainer
        gc.collect()
    assert "12 steps" in report_in(tmp_path)


def test_the_command_needs_no_torch(tmp_path):
    write_run(tmp_path, **FINISHED)
    program = "import sys; sys.modules['torch'] = None; from burnish.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", program, "report", tmp_path, "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout) == {"path": str(tmp_path / "report.html")}
    assert "41.2 → 63.4" in report_in(tmp_path)


def test_several_runs_are_compared_and_bad_input_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_run(tmp_path / name, **FINISHED)
    write_run(tmp_path / "edited", **FINISHED | {"intervals": 3})
    assert main(["report", "a", "b", "./a"]) == 0
    assert "2 runs compared" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
    for words, message in [
        (["a", "nowhere"], "nowhere is not a run"),
        (["a", "--out", "a/summary.json"], "ends in .html"),
        (["edited"], "not as burnish writes it"),
    ]:
        assert main(["report", *words]) == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.glob("*/report.html"))
