"""Results, on standard output."""

import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from burnish.console import format_seconds, printable
from burnish.files import plain_json
from burnish.runs import Run

_AGAINST = {"better": "better than", "same": "no different from", "worse": "WORSE than"}


def show(text: str) -> None:
    print(printable(text), flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(plain_json(value)), flush=True)


def show_items(items: Iterable[dict[str, Any]], as_json: bool, line: str) -> None:
    """One line for each item: JSON, or `line` filled in with the item's fields."""
    for item in items:
        if as_json:
            show_json(item)
        else:
            show(line.format_map(item).replace("\n", "\\n"))


def show_table(rows: Sequence[Sequence[str]], *, figures: bool = True) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        padded = [cell.rjust(width) if figures else cell.ljust(width) for cell, width in zip(cells, widths[1:])]
        show("  ".join([name.ljust(widths[0]), *padded]).rstrip())


def show_outcome(run: Run, as_json: bool) -> None:
    summary = run.summary
    if as_json:
        show_json({**summary, "path": str(run.path)})
        return
    metric, step = summary["metric"], summary["released_step"]
    columns = ["before", "after"] + (["last"] if step != summary["last_step"] else [])
    names = sorted(summary["after"], key=lambda name: name != metric)
    show("")
    show_table([["", *columns], *([name, *(_figure(summary[c].get(name)) for c in columns)] for name in names)])
    show("")
    low, high = summary["gain_intervals"]["after"]
    gain = summary["after"][metric] - summary["before"][metric]
    verdict = f"{summary['verdict']}: {metric} {gain:+.1f} on the {summary['measured_on']} data"
    is_too_small = summary["verdict"] == "same" and (low > 0 or high < 0)
    support = "too few examples to judge by" if is_too_small else f"95% interval {low:+.1f} to {high:+.1f}"
    lines = [["Verdict", f"{verdict} ({support})"]]
    last = f"The last step is {_AGAINST[summary['last_verdict']]} the start."
    if step == 0:
        lines.append(["", f"The release is the starting model. {last}"])
    elif step != summary["last_step"]:
        lines.append(["", f"Step {step} of {summary['last_step']} was picked. {last}"])
    lines += [["Note", note] for note in summary["notes"]]
    lines += [["Finding", "Step {step}: {message} {advice}".format_map(found)] for found in summary.get("findings", [])]
    lines.append(["Release", f"{run.path / 'release'} ({'verified' if summary['verified'] else 'NOT verified'})"])
    if (run.path / "report.html").exists():
        lines.append(["Report", str(run.path / "report.html")])
    lines.append(["App", shlex.join(["burnish", "serve", str(run.path)])])
    lines.append(["Time", format_seconds(summary["seconds"])])
    for position, words in enumerate(summary["next_commands"]):
        command = shlex.join(["burnish", *(str(run.path) if word == "RUN" else word for word in words)])
        lines.append(["" if position else "Next", command])
    show_table(lines, figures=False)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
