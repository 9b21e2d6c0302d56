"""The intensity range of a run, from a sample of its training images."""

import heapq
from typing import NamedTuple

from burnish.config.shared import DataSettings
from burnish.readers.check import CheckedData
from burnish.readers.images import UnreadableImage, samples_of
from burnish.readers.intensity import FULL, Bands, Intensity
from burnish.readers.names import counted

_MOST_IMAGES = 200
_IMAGES_TO_AN_OUTLIER = 50
_NEVER_DEEP = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")


class _Seen(NamedTuple):
    is_deep: bool
    has_window: bool
    bands: int
    span: tuple[float, float]
    full: tuple[float, float]


def choose_intensity(settings: DataSettings, data: CheckedData) -> None:
    """Write the range into the settings, and tell of it in the report. Ordinary images get "full"."""
    given, report = settings.intensity_range, data.report
    if given == "full" and settings.reading == 1:
        return
    seen = _sample(data, settings.bands)
    deep, most_bands = [each for each in seen if each.is_deep], max((each.bands for each in seen), default=0)
    unseen = [] if deep else [record for record in data.rows if record.image and data.facts[record.image].is_deep]
    if unseen and given is None:
        report.warnings.append(
            f"The image has more than 8 bits in {counted(len(unseen), 'row')}, such as {unseen[0].where}, but in too "
            "few training rows to choose a range from. It may look black. Give --data.intensity_range, such as 0,4095."
        )
    if given is None or given == "full":
        settings.intensity_range = _range(deep, fills_type=given == "full") if seen else "full"  # type: ignore[assignment]
    elif not unseen and not deep and given != (0, 255) and not any(each.has_window for each in seen):
        report.warnings.append("data.intensity_range is for images of more than 8 bits, and these have 8.")
    if settings.bands and data.train and most_bands < 2:
        report.warnings.append("data.bands is for TIFF files and arrays with several bands, and these are not such.")
    elif not settings.bands and most_bands not in (0, 1, 3):
        shown = "three are shown as red, green and blue" if most_bands > 3 else "is shown, as grey"
        report.warnings.append(
            f"The images have {most_bands} bands, and only the first {shown}. "
            "Choose with --data.bands, such as 3,2,1 or one number."
        )
    if seen and (intensity := Intensity.of(vars(settings))) != FULL:
        report.notes.append(f"Intensity: {intensity} (data.intensity_range).")


def _sample(data: CheckedData, bands: Bands) -> list[_Seen]:
    """Those that are no ordinary pictures, among images that are chosen by their content and not by their order."""
    paths = {
        data.digests[r.image]: r.image for r in data.train if r.image and not r.image.lower().endswith(_NEVER_DEEP)
    }
    seen = []
    for digest in heapq.nsmallest(_MOST_IMAGES, paths):
        try:
            found = samples_of(paths[digest], bands)
        except UnreadableImage:
            continue  # it has gone bad since it was checked, which training reports
        if found:
            seen.append(_Seen(found.is_deep, bool(found.window), found.bands, found.span(), found.range("full")))
    return seen


def _range(deep: list[_Seen], *, fills_type: bool) -> tuple[float, float] | str:
    from burnish.readers.samples import rounded_range

    if not deep:
        return 0, 255
    if 2 * sum(each.has_window for each in deep) > len(deep):
        return "per_image"
    if fills_type:
        return min(each.full[0] for each in deep), max(each.full[1] for each in deep)
    lows, highs = (sorted(ends) for ends in zip(*(each.span for each in deep)))
    outliers = len(deep) // _IMAGES_TO_AN_OUTLIER
    return rounded_range(lows[outliers], highs[-1 - outliers])
