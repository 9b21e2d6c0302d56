"""The settings of the refine recipe."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from burnish.config.shared import EvalSettings, Section, Settings, TrainSettings
from burnish.config.vit import ViTSettings

ShiftKind = Literal["stain", "blur", "exposure", "noise", "jpeg"]
Positive = Annotated[float, Field(gt=0)]


class ImageSettings(Section):
    size: int | None = Field(None, ge=1)
    """The model sees each image's middle square at this many pixels. By default chosen from the images' own size."""
    mean: tuple[float, float, float] | None = None
    """The normalisation's mean. By default the model's own, or else ImageNet's."""
    std: tuple[Positive, Positive, Positive] | None = None
    """Its standard deviation, likewise."""


class ShiftSettings(Section):
    kinds: tuple[ShiftKind, ...] = Field(("stain", "blur", "exposure"), min_length=1)
    """The simulated changes to ignore. Each view gets one draw of each."""
    unseen: tuple[ShiftKind, ...] | None = None
    """Changes that are measured and never trained on. By default jpeg, or noise where that is among `kinds`."""
    strength: float = Field(1.0, gt=0, le=4)
    """Scales every change."""
    views: int | None = Field(None, ge=0)
    """Simulated views of each training image, each of which costs one pass. 3, or 0 with data.twin_column."""

    @model_validator(mode="after")
    def _unseen_stay_unseen(self) -> "ShiftSettings":
        if both := sorted(set(self.kinds) & set(self.unseen or ())):
            raise ValueError(f"shifts.kinds and shifts.unseen both have {' and '.join(both)}. Take it out of one.")
        return self

    def unseen_kinds(self) -> tuple[ShiftKind, ...]:
        spare: tuple[ShiftKind, ...] = ("jpeg", "noise")
        return tuple(kind for kind in spare if kind not in self.kinds)[:1] if self.unseen is None else self.unseen


class RefineHeadSettings(Section):
    atoms: int = Field(16, ge=1)
    """The low-rank maps that the head mixes."""
    rank: int = Field(8, ge=1)
    """The rank of each."""
    hidden: int = Field(256, ge=1)
    """The hidden width of the two small networks that give the mixture and the shift."""


class RefineLossSettings(Section):
    temperature: float = Field(0.05, gt=0)
    """InfoNCE's temperature."""
    anchor: float = Field(1.0, ge=0)
    """How hard each view is pulled to the backbone's embedding of the clean image, which keeps what that knows."""


class RefineTrainSettings(TrainSettings):
    max_images: int | None = Field(None, ge=2)
    """Train on a fixed sample of so many images or sets of twins. By default 20,000, or what a time budget allows."""


class RefineEvalSettings(EvalSettings):
    max_images: int | None = Field(None, ge=1)
    """Measure on a fixed sample of so many. By default 5,000, or what a time budget allows."""
    site_column: str | None = None
    """The column that names the scanner, lab or camera, for the robustness index. By default one with a usual name."""
    site_neighbours: int = Field(11, ge=1)
    """The neighbours of each image that the robustness index counts."""


class RefineSettings(Settings):
    vit: ViTSettings = ViTSettings()
    images: ImageSettings = ImageSettings()
    shifts: ShiftSettings = ShiftSettings()
    head: RefineHeadSettings = RefineHeadSettings()
    loss: RefineLossSettings = RefineLossSettings()
    train: RefineTrainSettings = RefineTrainSettings()
    eval: RefineEvalSettings = RefineEvalSettings()
