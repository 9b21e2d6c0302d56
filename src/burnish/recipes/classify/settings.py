"""The settings of the classify recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from burnish.config.shared import EvalSettings, Section, Settings, TrainSettings
from burnish.config.vit import ViTSettings


class InputSettings(Section):
    size: PositiveInt | None = None
    """Each whole image is resized to this height, in pixels. By default chosen from the images' own size."""
    width: PositiveInt | None = None
    """And to this width. By default `size`, or where that is chosen too, from the images' own shape."""
    mean: tuple[float, float, float] | None = None
    """The normalisation's mean. By default the model's own, or else ImageNet's."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Its standard deviation, likewise."""


class TuningSettings(Section):
    blocks: NonNegativeInt | Literal["all"] | None = None
    """How many of the backbone's last blocks train: 0, `all`, or by default a third, and half for small images."""
    token_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the patches that a step sees. By default a fifth, and 64 at least."""
    head_lr: float = Field(1e-3, gt=0)
    """The head's peak learning rate. `train.lr` is the last block's."""
    layer_decay: float = Field(0.85, gt=0, le=1)
    """Each block's learning rate, as a share of the next one's."""
    smoothing: float = Field(0.1, ge=0, lt=1)
    """Label smoothing, where each image has one label."""
    cache_gigabytes: float = Field(8.0, ge=0)
    """The most disk that one run's cached activations take. Those of further images are computed at each use."""


class AugmentSettings(Section):
    enabled: bool = False
    """Change each training image at random. Its activations then cannot be cached."""
    least_area: float = Field(0.35, gt=0, le=1)
    """The smallest share of an image that a crop covers."""
    flip: bool = True
    """Mirror half the images, left to right."""
    jitter: float = Field(0.2, ge=0, lt=1)
    """The largest change of brightness, contrast and saturation."""


class ClassifyTrainSettings(TrainSettings):
    max_images: int | None = Field(None, ge=2)
    """Train on a fixed sample of so many images, from every class. By default all, or what a time budget allows."""


class ClassifyEvalSettings(EvalSettings):
    max_images: int | None = Field(None, ge=1)
    """Measure and calibrate on a fixed sample of so many. By default 10,000, or what a time budget allows."""


class ClassifySettings(Settings):
    vit: ViTSettings = ViTSettings()
    images: InputSettings = InputSettings()
    tuning: TuningSettings = TuningSettings()
    augment: AugmentSettings = AugmentSettings()
    train: ClassifyTrainSettings = ClassifyTrainSettings()
    eval: ClassifyEvalSettings = ClassifyEvalSettings()
