"""What the page shows of a classifier: each class's scores, its surest mistakes, and two curves."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from burnish.files import read_json
from burnish.report.curves import Chart, Series, line_chart
from burnish.report.examples import Example, ExampleSection

_MOST_CLASSES, _MOST_MISTAKES = 100, 18
_SET_ASIDE = range(0, 81, 5)


class ClassScore(NamedTuple):
    name: str
    images: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass
class ClassifierSection:
    scores: list[ClassScore]
    """The weakest first."""
    left_out: int
    mistakes: list[Example]
    by_sureness: Chart | None
    cutoffs: list[tuple[int, float, float]]
    """The percent that is set aside, the least confidence that is kept, and the percent right among those."""
    learning_curve: Chart | None
    last_gain: float | None
    """What the second half of the training images added."""


def classifier_section(run: Path, work: ExampleSection) -> ClassifierSection | None:
    """Of the released model, or of the start where the run has not finished."""
    released = work.examples[work.titles.index("After") if "After" in work.titles else 0] if work.examples else []
    examples = sorted((each for each in released if "predicted" in each), key=lambda each: -each["confidence"])
    if not examples:
        return None
    right, cutoffs = list(accumulate(each["correct"] for each in examples)), []
    for percent in _SET_ASIDE:
        kept = max(1, round(len(examples) * (1 - percent / 100)))
        cutoffs.append((percent, examples[kept - 1]["confidence"], 100 * right[kept - 1] / kept))
    sureness = Series("percent right", [[(percent, accuracy) for percent, _, accuracy in cutoffs]])
    scores = class_scores(examples)
    return ClassifierSection(
        scores[:_MOST_CLASSES],
        max(0, len(scores) - _MOST_CLASSES),
        [each for each in examples if not each["correct"]][:_MOST_MISTAKES],
        line_chart("By the percent of images set aside", [sureness], _SET_ASIDE[-1], may_be_log=False),
        [cutoff for cutoff in cutoffs if cutoff[0] in (10, 20, 50)],
        *_learning_curve(run),
    )


def class_scores(examples: list[Example]) -> list[ClassScore]:
    sizes, claims = (Counter(name for each in examples for name in each[key]) for key in ("labels", "predicted"))
    hits = Counter(name for each in examples for name in each["predicted"] if name in each["labels"])
    scores = [
        ClassScore(
            name,
            sizes[name],
            100 * hits[name] / claims[name] if claims[name] else None,
            100 * hits[name] / sizes[name] if sizes[name] else None,
            200 * hits[name] / (claims[name] + sizes[name]),
        )
        for name in sizes | claims
    ]
    return sorted(scores, key=lambda score: (score.f1, score.name))


def _learning_curve(run: Path) -> tuple[Chart | None, float | None]:
    path = next(run.glob("stages/*/learning_curve.json"), None)
    stored = read_json(path) if path else {}
    points = [(images, score) for images, score in stored.get("points", [])]
    if len(points) < 2:
        return None, None
    series = Series(stored["metric"], [points], 1)
    chart = line_chart("By the number of training images", [series], points[-1][0], may_be_log=False)
    return chart, points[-1][1] - points[-2][1]
