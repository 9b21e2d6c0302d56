import pytest

import burnish
from burnish.api.evaluate import evaluate_with_interval
from burnish.data.scenes import write_boards


@pytest.mark.slow
def test_the_end_is_told_with_a_verdict_that_counts_every_validated_step(tmp_path):
    heard = []

    class Listener(burnish.Callback):
        def on_end(self, run):
            heard.append((run.summary, (run.path / "report.html").exists()))

    data = write_boards(tmp_path / "data", train=40, val=50)
    settings = {"eval.every_steps": 2, "eval.gallery_images": 25, "checkpoint.keep": 1}
    run = burnish.train(data, tmp_path / "run", preset="tiny", max_steps=9, settings=settings, callbacks=[Listener()])
    summary = run.summary
    assert heard == [(summary, True)] and summary["status"] == "done" and summary["verified"]
    assert summary["candidates"] == len([2, 4, 6, 8, 9, "a blend", "the correction for hubs"])
    low, high = summary["intervals"]["before"]
    assert f"(95% interval {low:.1f} to {high:.1f})" in (run.path / "run.log").read_text(encoding="utf-8")
    assert "2 galleries of about 25" in summary["notes"][0]
    metrics, intervals = evaluate_with_interval(run.path, data, None, {"train.precision": "fp32"})
    assert metrics == pytest.approx(summary["after"], abs=1)
    assert intervals == {"mean_recall": pytest.approx(summary["intervals"]["after"], abs=1)}
