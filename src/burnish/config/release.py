"""The settings of `release` and `verify`."""

from pydantic import Field

from burnish.config.shared import AbsolutePath, Section
from burnish.config.vit import ViTSettings


class Int8Settings(Section):
    max_loss: float = Field(1.0, ge=0)
    """The points of the headline metric that int8 may lose."""
    data: AbsolutePath = None
    """What to measure that on, as for `burnish eval`. By default the run's own validation data."""


class ExportSettings(Section):
    vit: ViTSettings = ViTSettings()
    int8: Int8Settings = Int8Settings()
