"""What the page shows of a segmenter beside its examples: each class's colour, IoU and Dice."""

from typing import NamedTuple

from burnish.report.examples import ExampleSection
from burnish.report.outcome import RunOutcome


class ClassOverlap(NamedTuple):
    name: str
    colour: str
    scores: list[float | None]
    """The IoU under each of the outcome's columns, and then the Dice. None where the class is absent."""


def class_overlaps(work: ExampleSection, outcome: RunOutcome) -> list[ClassOverlap]:
    legends = (each["colours"] for examples in work.examples for each in examples if "colours" in each)
    colours: dict[str, str] = next(legends, {})
    columns = outcome.columns.values()
    return [
        ClassOverlap(name, colour, [column.get(f"{kind}/{name}") for kind in ("iou", "dice") for column in columns])
        for name, colour in colours.items()
    ]
