"""What the deep check found: as lines, as JSON and as a page."""

from dataclasses import dataclass, field
from typing import Any

from burnish.readers import DataReport
from burnish.readers.intensity import Intensity
from burnish.readers.names import counted, quoted
from burnish.readers.record import place
from burnish.readers.report import SPLIT_NAMES
from burnish.report.pages import render
from burnish.report.pictures import Thumbnails

Row = dict[str, Any]

_TITLES = {
    "near_duplicates": "Near-duplicates",
    "outliers": "Outliers",
    "wrong_labels": "Probably wrong labels",
    "mismatched_captions": "Probably mismatched captions",
}
_PRINTED, _PICTURED = 5, 24


@dataclass
class DeepFindings:
    """Each list has the most suspect row first, and is None where that was not judged."""

    model: str | None = None
    image_size: int | None = None
    images: int = 0
    label_agreement: float | None = None
    """The percentage of images whose labels the model gives too, without having seen them."""
    near_duplicates: list[Row] | None = None
    outliers: list[Row] | None = None
    wrong_labels: list[Row] | None = None
    mismatched_captions: list[Row] | None = None
    not_judged: list[str] = field(default_factory=list)

    def judged(self) -> dict[str, list[Row]]:
        return {kind: rows for kind in _TITLES if (rows := getattr(self, kind)) is not None}

    def lines(self) -> list[str]:
        lines = [f"Deep check: {counted(self.images, 'image')}, seen by {self.model} at {self.image_size} px"]
        for kind, rows in self.judged().items():
            lines.append(f"{_TITLES[kind]}: {len(rows):,}")
            lines += [f"  {_subject(row)}: {_remark(row)}" for row in rows[:_PRINTED]]
            if len(rows) > _PRINTED:
                lines.append(
                    f"  and {len(rows) - _PRINTED:,} more; --json lists them all, and --out FILE.html shows them"
                )
        return (lines if self.model else []) + [f"Not judged. {text}" for text in self.not_judged]


@dataclass
class DeepReport(DataReport):
    deep: DeepFindings = field(default_factory=DeepFindings)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"deep": vars(self.deep)}

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *self.deep.lines()])


def deep_page(report: DeepReport, name: str, intensity: Intensity) -> str:
    return render(
        "deep_check.html.jinja",
        name=name,
        data=report.as_json(),
        found=report.deep,
        titles=_TITLES,
        split_names=SPLIT_NAMES,
        most=_PICTURED,
        subject=_subject,
        remark=_remark,
        labels=_labels,
        thumbnails={kind: Thumbnails(intensity) for kind in _TITLES},
    )


def _subject(row: Row) -> str:
    where = place(row["file"], row["line"])
    return f"{row['name']} ({where})" if row["line"] and where != row["name"] else str(row["name"])


def _labels(label: str | list[str]) -> str:
    return quoted([label] if isinstance(label, str) else label) or "no label"


def _remark(row: Row) -> str:
    if other := row.get("other"):
        remark = f"{'a copy of' if row['kind'] == 'copy' else 'very like'} {other['name']}"
        remark += ", in another split" * (
            other["split"] != row["split"] and "left out" not in (other["split"], row["split"])
        )
        return remark + ", with another label" * (other["label"] != row["label"])
    if "suggested" in row:
        return f"has {_labels(row['label'])}, and looks like {_labels(row['suggested'])}"
    if "caption" in row:
        return quoted([row["caption"]])
    return f"{row['score']:.1f} times as far from its neighbours as is usual"
