"""The deep check: what only a model can see in the data."""

from pathlib import Path

from burnish import outputs
from burnish.config.shared import Settings
from burnish.readers import CheckedData
from burnish.readers.intensity import Intensity
from burnish.report.deep_check import DeepFindings, DeepReport, deep_page

_NO_JUDGE = {"questions": "Questions and answers", "masks": "Masks"}


def deep_check(settings: Settings, data: CheckedData, out: str | Path | None) -> DeepReport:
    found, intensity = DeepFindings(), Intensity.of(vars(settings.data))
    inputs = [settings.data.path, *data.digests]
    if out:
        outputs.check_file(out, outputs.PAGE, inputs)
    if len({record.image for record in data.rows} - {None}) < 2:
        found.not_judged.append("Anything: the deep check compares images, and this data has fewer than two.")
    else:
        from burnish.api.deep.inspection import inspect  # it needs torch

        inspect(found, settings, data, intensity)
    if data.kind in _NO_JUDGE:
        found.not_judged.append(f"{_NO_JUDGE[data.kind]}: only their images are looked at.")
    if data.stream:
        found.not_judged.append("The rest of the stream: only its sample is looked at (data.stream_sample).")
    report = DeepReport(**vars(data.report), deep=found)
    if out:
        outputs.write_page(out, deep_page(report, Path(settings.data.path).resolve().name, intensity), inputs)
    return report
