"""The model's work on held-out examples, before beside after: which to show, and how an output differs."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Literal, NamedTuple

from burnish.files import read_json
from burnish.report.wording import clipped

Example = dict[str, Any]
Case = tuple[Example, ...]
"""One example as each of the shown steps did it."""

_SHOWN = {"At random": 4, "Largest gains": 3, "Largest losses": 2, "Worst": 3}

# Scripts without spaces (Thai, kana, Han) are compared character by character.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\s*(?:[^\W{_UNSPACED}]+|\S)|\s+")
_MOST_CHARACTERS = 600


def _by_rank(example: Example) -> float:
    return -math.log(example["rank"])


def _by_neighbours(example: Example) -> float:
    """Being right comes first, and then the share of neighbours with the same label."""
    agreeing = [example["label"] is not None and each["label"] == example["label"] for each in example["neighbours"]]
    return 2 * example["correct"] + sum(agreeing) / max(1, len(agreeing))


def _by_confidence(example: Example) -> float:
    return example["confidence"] if example["correct"] else -example["confidence"]


def _by_score(example: Example) -> float:
    return math.nan if example.get("score") is None else float(example["score"])


class _Kind(NamedTuple):
    key: str
    """What such examples have, and those of the later kinds lack."""
    score: Callable[[Example], float]


_KINDS = {
    "search": _Kind("found", _by_rank),
    "neighbours": _Kind("neighbours", _by_neighbours),
    "labels": _Kind("predicted", _by_confidence),
    "masks": _Kind("mask", _by_score),
    "answer": _Kind("question", _by_score),
    "text": _Kind("input", _by_score),
    "caption": _Kind("references", _by_score),
}


@dataclass
class ExampleGrid:
    kind: str
    titles: list[str]
    groups: dict[str, list[Case]]
    count: int
    gains: int
    losses: int


@dataclass
class ExampleSection:
    titles: list[str]
    examples: list[list[Example]]
    """For each title."""

    def grids(self) -> list[ExampleGrid]:
        """A step may lack a kind: there are no captions before the decoder is trained."""
        kinds: dict[str, dict[str, list[Example]]] = defaultdict(lambda: defaultdict(list))
        for title, examples in zip(self.titles, self.examples):
            for example in examples:
                if kind := _kind_of(example):
                    kinds[kind][title].append(example)
        return [_grid(kind, list(sides), list(zip(*sides.values()))) for kind, sides in kinds.items()]


def read_examples(run: Path, summary: dict[str, Any]) -> ExampleSection:
    """Where the starting model was released, the last step stands beside it. An unfinished run has only its start."""
    names = summary.get("evaluations") or {"before": "val-step-000000.json"}
    shown = {"Before": names["before"]}
    for title, key in (("After", "after"), ("Last step, not released", "last")):
        if len(shown) == 1 and names.get(key, names["before"]) != names["before"]:
            shown[title] = names[key]
    paths = {title: run / "evaluations" / Path(name).name for title, name in shown.items()}
    found = {title: read_json(path)["examples"] for title, path in paths.items() if path.is_file()}
    return ExampleSection(list(found), list(found.values()))


def _kind_of(example: Example) -> str | None:
    return next((name for name, kind in _KINDS.items() if kind.key in example), None)


def _grid(kind: str, titles: list[str], cases: Sequence[Case]) -> ExampleGrid:
    score = _KINDS[kind].score
    after = [score(case[-1]) for case in cases]
    change = [last - score(case[0]) for case, last in zip(cases, after)]

    # The first group is drawn blind to the scores, so that it shows the model as it usually is.
    shuffled = random.Random(0).sample(range(len(cases)), len(cases))
    scored = [at for at in shuffled if math.isfinite(change[at])]
    best = max((after[at] for at in scored), default=0)
    orders = {
        "At random": shuffled,
        "Largest gains": sorted((at for at in scored if change[at] > 0), key=lambda at: -change[at]),
        "Largest losses": sorted((at for at in scored if change[at] < 0), key=lambda at: change[at]),
        "Worst": sorted((at for at in scored if after[at] < best), key=lambda at: after[at]),
    }
    groups = {title: [cases[at] for at in order[: _SHOWN[title]]] for title, order in orders.items() if order}
    return ExampleGrid(kind, titles, groups, len(cases), len(orders["Largest gains"]), len(orders["Largest losses"]))


class DiffSpan(NamedTuple):
    text: str
    kind: Literal["same", "extra", "missing"] = "same"


def marked(output: str, reference: str) -> list[DiffSpan]:
    """The pieces that are not `missing` join to the output."""
    written, wanted = _words(output), _words(reference)
    pieces = []
    for change, start, stop, wanted_start, wanted_stop in _matcher(written, wanted).get_opcodes():
        if start < stop:
            pieces.append(DiffSpan("".join(written[start:stop]), "same" if change == "equal" else "extra"))
        if change != "equal" and wanted_start < wanted_stop:
            pieces.append(DiffSpan("".join(wanted[wanted_start:wanted_stop]), "missing"))
    return pieces


def nearest_reference(output: str, references: Sequence[str]) -> str:
    return max(references, key=lambda reference: _matcher(_words(output), _words(reference)).ratio(), default="")


def _words(text: str) -> list[str]:
    """Each with the space before it."""
    return _WORD.findall(clipped(text, _MOST_CHARACTERS))


def _matcher(first: list[str], second: list[str]) -> SequenceMatcher[str]:
    return SequenceMatcher(None, [word.strip() for word in first], [word.strip() for word in second], autojunk=False)
