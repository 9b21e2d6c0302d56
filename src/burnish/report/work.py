"""The model's work on held-out examples, before beside after: which evaluations, and which of their examples."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from burnish.files import read_json

Example = dict[str, Any]
Case = tuple[Example, ...]
"""One example as each of the shown steps did it."""

_SHOWN = {"At random": 4, "Largest gains": 3, "Largest losses": 2, "Worst": 3}


def _by_rank(example: Example) -> float:
    return -math.log(example["rank"])


def _by_neighbours(example: Example) -> float:
    """Being right comes first, and then the share of neighbours with the same label."""
    agreeing = [example["label"] is not None and each["label"] == example["label"] for each in example["neighbours"]]
    return 2 * example["correct"] + sum(agreeing) / max(1, len(agreeing))


def _by_score(example: Example) -> float:
    return math.nan if example.get("score") is None else float(example["score"])


class _Kind(NamedTuple):
    key: str
    """What such examples have, and those of the later kinds lack."""
    score: Callable[[Example], float]


_KINDS = {
    "search": _Kind("found", _by_rank),
    "neighbours": _Kind("neighbours", _by_neighbours),
    "answer": _Kind("question", _by_score),
    "text": _Kind("input", _by_score),
    "caption": _Kind("references", _by_score),
}


@dataclass
class Gallery:
    kind: str
    titles: list[str]
    groups: dict[str, list[Case]]
    count: int
    gains: int
    losses: int


@dataclass
class Work:
    titles: list[str]
    examples: list[list[Example]]
    """For each title."""

    def galleries(self) -> list[Gallery]:
        """A step may lack a kind: there are no captions before the decoder is trained."""
        kinds: dict[str, dict[str, list[Example]]] = defaultdict(lambda: defaultdict(list))
        for title, examples in zip(self.titles, self.examples):
            for example in examples:
                if kind := _kind_of(example):
                    kinds[kind][title].append(example)
        return [_gallery(kind, list(sides), list(zip(*sides.values()))) for kind, sides in kinds.items()]


def read_work(run: Path, summary: dict[str, Any]) -> Work:
    """Where the starting model was released, the last step stands beside it. An unfinished run has only its start."""
    names = summary.get("evaluations") or {"before": "val-step-000000.json"}
    shown = {"Before": names["before"]}
    for title, key in (("After", "after"), ("Last step, not released", "last")):
        if len(shown) == 1 and names.get(key, names["before"]) != names["before"]:
            shown[title] = names[key]
    paths = {title: run / "evaluations" / Path(name).name for title, name in shown.items()}
    found = {title: read_json(path)["examples"] for title, path in paths.items() if path.is_file()}
    return Work(list(found), list(found.values()))


def _kind_of(example: Example) -> str | None:
    return next((name for name, kind in _KINDS.items() if kind.key in example), None)


def _gallery(kind: str, titles: list[str], cases: Sequence[Case]) -> Gallery:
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
    return Gallery(kind, titles, groups, len(cases), len(orders["Largest gains"]), len(orders["Largest losses"]))
