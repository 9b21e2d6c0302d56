"""How deep samples and many bands become an 8-bit RGB picture: the choice that a run makes once, and stores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Bands = tuple[int, ...] | None


@dataclass(frozen=True)
class Intensity:
    range: tuple[float, float] | str = "full"
    """The values that become black and white, "full" or "per_image". `samples.py` says what the words mean."""
    bands: Bands = None
    """Those to show as red, green and blue, or one as grey, counting from 1."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Intensity":
        """From a run's `data` settings, or from a release's processor, which uses the same names."""
        span, bands = stored.get("intensity_range") or "full", stored.get("bands")
        return cls(span if isinstance(span, str) else (float(span[0]), float(span[1])), tuple(bands) if bands else None)

    @classmethod
    def of_run(cls, config: Mapping[str, Any]) -> "Intensity":
        return cls.of(config["data"]) if isinstance(config.get("data"), Mapping) else FULL

    def as_json(self) -> dict[str, Any]:
        """Nothing for ordinary images, so that their releases and caches are as they would be without this."""
        if self == FULL:
            return {}
        span = self.range if isinstance(self.range, str) else list(self.range)
        return {"intensity_range": span, "bands": list(self.bands) if self.bands else None}

    def __str__(self) -> str:
        if isinstance(self.range, str):
            own = "the range of its type" if self.range == "full" else "a range that suits it"
            text = f"each image is shown through its DICOM window, or else {own}"
        else:
            text = f"{self.range[0]:g} is black and {self.range[1]:g} is white"
        if self.bands and len(self.bands) == 1:
            return f"{text}, in band {self.bands[0]}"
        return text + (f", with bands {', '.join(map(str, self.bands))} as red, green and blue" if self.bands else "")


FULL = Intensity()
PER_IMAGE = Intensity("per_image")
