"""Which of the log's metrics are drawn, for one run or for several."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from burnish.report.charts import Chart, Mark, Point, Series, is_number, line_chart

History = Sequence[dict[str, Any]]

_NOT_CURVES = {"step", "seconds", "epoch", "epoch_loss", "epoch_seconds", "skipped_steps"}
_MOST_CHARTS = 40
_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "samples_per_second": "Samples a second",
    "grad_norm": "Gradient norm",
    "data_wait_share": "Share of time waiting for data",
    "peak_memory": "Peak memory, bytes",
    "embedding_spread": "Spread of the embeddings",
    "embedding_rank": "Rank of the embeddings",
}


class Curves(NamedTuple):
    main: list[Chart]
    more: list[Chart]
    marks: list[Mark]


def run_curves(history: History, summary: dict[str, Any]) -> Curves:
    metrics, marks, end = _metrics(history), _marks(history, summary), last_step(history)

    def chart(name: str) -> Chart | None:
        series = [Series("", metrics.get(name, []), int(name.startswith("val_")))]
        if name == "loss":
            series = [series[0]._replace(name="training"), Series("validation", metrics.get("val_loss", []), 1)]
        return line_chart(_title(name), series, end, marks, may_be_log=name != "lr")

    headline = f"val_{summary.get('metric')}"
    validated = [name for name in metrics if name.startswith("val_") and name != "val_loss"]
    main = ["loss", *([headline] if headline in validated else validated[:1] or ["grad_norm"])]
    main += ["lr", "samples_per_second"]
    more = [name for name in dict.fromkeys([*validated, *metrics]) if name not in (*main, "val_loss")][:_MOST_CHARTS]
    return Curves(list(filter(None, map(chart, main))), list(filter(None, map(chart, more))), marks)


def compared_curves(histories: dict[str, History], metrics: Sequence[str]) -> list[Chart]:
    """Each run keeps its colour, which is its position."""
    logged = {run: _metrics(history) for run, history in histories.items()}
    end = max(map(last_step, histories.values()))
    names = dict.fromkeys(["loss", *(f"val_{metric}" for metric in metrics), "val_loss", "lr", "samples_per_second"])
    charts = (
        line_chart(
            _title(name),
            [Series(run, own.get(name, []), colour) for colour, (run, own) in enumerate(logged.items())],
            end,
            may_be_log=name != "lr",
        )
        for name in names
    )
    return list(filter(None, charts))


def last_step(history: History) -> int:
    return max((line["step"] for line in history), default=0)


def _metrics(history: History) -> dict[str, list[list[Point]]]:
    """Each metric's points, stage by stage."""
    found: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for line in history:
        nested = {f"embedding_{name}": value for name, value in line.get("embeddings", {}).items()}
        for name, value in (line | nested).items():
            if name not in _NOT_CURVES and is_number(value):
                found[name][line.get("stage", "")].append((line["step"], value))
    return {name: list(stages.values()) for name, stages in found.items()}


def _marks(history: History, summary: dict[str, Any]) -> list[Mark]:
    starts: dict[str, int] = {}
    for line in history:
        starts.setdefault(line.get("stage", ""), line["step"])
    marks = [Mark(step, "stage", f"{stage} begins") for stage, step in list(starts.items())[1:]]
    for key, label in (("released_step", "released"), ("best_step", "best")):
        if summary.get(key) is not None:
            marks.append(Mark(summary[key], "picked", label))
    return marks + [
        Mark(each["step"], "finding", each["kind"].replace("_", " ")) for each in summary.get("findings", [])
    ]


def _title(name: str) -> str:
    return f"Validation {name.removeprefix('val_')}" if name.startswith("val_") else _TITLES.get(name, name)
