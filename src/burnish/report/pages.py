"""Gathering what a run folder holds, and filling the templates with it."""

import json
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from burnish import __version__
from burnish.config.recipes import RECIPES
from burnish.console import format_seconds
from burnish.files import flatten, read_json
from burnish.readers.intensity import Intensity
from burnish.report import layers, pictures
from burnish.report.classifier import classifier_section
from burnish.report.curves import Estimate, compared_curves, estimates_axis, run_curves
from burnish.report.examples import marked, nearest_reference, read_examples
from burnish.report.outcome import RunOutcome, outcome_of
from burnish.report.pictures import Thumbnails
from burnish.report.segmenter import class_overlaps
from burnish.report.wording import clipped, number, valid_text
from burnish.runs import Run
from burnish.runs.commands import RUN, command_line

_MOST_SETTINGS, _LOG_LINES = 400, 4


def run_page(run: Run) -> str:
    summary, history = run.summary, run.history
    work, progress = read_examples(run.path, summary), _progress(run, summary, history)
    return render(
        "run.html.jinja",
        **progress,
        name=run.path.resolve().name,
        work=work,
        grids=work.grids(),
        maps=pictures.embedding_maps(work),
        patches=pictures.patch_pictures(work),
        confusion=pictures.confusion(work),
        classifier=classifier_section(run.path, work),
        overlaps=class_overlaps(work, progress["outcome"]),
        thumbnails=Thumbnails(Intensity.of_run(run.config)),
        data=_read_if_there(run.path / "data_check.json"),
        heat_maps=layers.heat_maps(history),
        replay=layers.replay(history),
        settings=_by_section(_settings(run)),
    )


def progress_fragment(run: Run) -> str:
    """The verdict, the findings and the curves, for a page that has the report's style sheet."""
    return render("progress.html.jinja", **_progress(run, run.summary, run.history))


def comparison_page(runs: Sequence[Run]) -> str:
    named = dict(zip(_names(runs), runs))
    summaries = {name: run.summary for name, run in named.items()}
    histories = {name: run.history for name, run in named.items()}
    outcomes = {name: outcome_of(summaries[name], histories[name]) for name in named}
    headlines = list(dict.fromkeys(outcome.metric for outcome in outcomes.values() if outcome.metric))
    settings = [_settings(run) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = {key: [own.get(key, "–") for own in settings] for key in keys}
    return render(
        "comparison.html.jinja",
        summaries=summaries,
        outcomes=outcomes,
        estimates={metric: _released(outcomes, metric) for metric in headlines},
        metrics=list(dict.fromkeys([*headlines, *(name for each in outcomes.values() for name in each.metrics)])),
        same_data=len({_held_out(run) for run in runs}) == 1,
        charts=compared_curves(dict(histories), headlines),
        differing={key: values for key, values in rows.items() if len(set(values)) > 1},
    )


def _progress(run: Run, summary: dict[str, Any], history: list[dict[str, Any]]) -> dict[str, Any]:
    commands = summary.get("next_commands", []) if summary["status"] == "done" else []
    if summary["status"] == "interrupted" and summary["recipe"] != "fit":
        commands = [["resume", RUN]]
    spec = RECIPES.get(summary["recipe"])
    return {
        "summary": summary,
        "outcome": outcome_of(summary, history),
        "meanings": summary.get("meanings") or (spec.meanings if spec else {}),
        "curves": run_curves(history, summary),
        "latest": _end_of_log(run) if summary["status"] == "running" else [],
        "monitored": any(line.get("kind") == "layers" for line in history),
        "commands": [command_line(words, run.path) for words in commands],
    }


def _end_of_log(run: Run) -> list[str]:
    """It says what is going on before the first step, and its times give away a run that was killed."""
    with suppress(OSError), (run.path / "run.log").open(encoding="utf-8", errors="replace") as log:
        return [line.rstrip() for line in deque(log, _LOG_LINES)]
    return []


def _settings(run: Run) -> dict[str, str]:
    given = [(key, value) for key, value in flatten(run.config).items() if value is not None][:_MOST_SETTINGS]
    return {key: value if isinstance(value, str) else json.dumps(value, default=str) for key, value in given}


def _by_section(settings: dict[str, str]) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".") if "." in key else ("run", "", key)
        sections.setdefault(section, {})[name] = value
    return sections


def _names(runs: Sequence[Run]) -> list[str]:
    """The shortest endings of their paths that tell the runs apart."""
    paths = [Path(os.path.abspath(run.path)).parts for run in runs]
    longest = max(map(len, paths))
    length = next((n for n in range(1, longest) if len({parts[-n:] for parts in paths}) == len(paths)), longest)
    return [str(PurePath(*parts[-length:])) for parts in paths]


def _released(outcomes: dict[str, RunOutcome], metric: str) -> list[Estimate]:
    return [
        estimate._replace(name=name, kind=f"c{colour % 12}")
        for colour, (name, outcome) in enumerate(outcomes.items())
        for estimate in outcome.estimates
        if outcome.metric == metric and estimate.kind == "after"
    ]


def _held_out(run: Run) -> str:
    """What names the data that the run's metrics are from."""
    fingerprint = _read_if_there(run.path / "fingerprint.json") or {}
    return str(
        next(filter(None, (fingerprint.get(f"{split} content") for split in ("test", "val", "validation"))), None)
    )


def _read_if_there(path: Path) -> Any:
    return read_json(path) if path.is_file() else None


def render(template: str, package: str = "burnish.report", /, **context: Any) -> str:
    """Another package's templates may use the report's."""
    return valid_text(_environment(package).get_template(template).render(context))


@cache
def style_sheet() -> str:
    return (files("burnish.report") / "templates" / "style.css").read_text(encoding="utf-8")


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("burnish.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, clipped=clipped, duration=format_seconds, file_name=lambda path: PurePath(str(path)).name
    )
    environment.globals.update(
        version=__version__,
        style_sheet=style_sheet,
        estimates_axis=estimates_axis,
        marked=marked,
        nearest_reference=nearest_reference,
    )
    return environment
