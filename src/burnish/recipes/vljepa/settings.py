"""The settings of the vljepa recipe."""

from typing import Annotated, NamedTuple

from pydantic import Field, model_validator

from burnish.config.shared import AbsolutePath, EvalSettings, Formerly, Section, Settings, TrainSettings

RANDOM = "random"
"""In place of an encoder's name: a transformer of the given size, with fresh weights."""


class EncoderSettings(Section):
    name: str = RANDOM
    """A Hub name, a folder, a run, or "random" for fresh weights."""
    lr_multiplier: float = Field(0.0, ge=0)
    """Its learning rate as a multiple of train.lr. 0 freezes it: it then runs once, into the cache."""
    width: int = Field(32, ge=1)
    """The width of a random encoder."""
    layers: int = Field(1, ge=1)
    """The depth of a random encoder."""
    heads: int = Field(2, ge=1)
    """The attention heads of a random encoder."""


class XEncoderSettings(EncoderSettings):
    image_size: int | None = Field(None, ge=8)
    """Whole images are resized to this square. By default the encoder's own size."""
    patch_size: int = Field(8, ge=1)
    """The patch size of a random encoder."""
    grid: int = Field(4, ge=1)
    """The patches are averaged into grid x grid tokens, which is what the cache stores."""


class YEncoderSettings(EncoderSettings):
    max_tokens: int = Field(128, ge=4)
    """Longer texts are cut, and counted in a warning. The encoder's own limit holds too."""
    vocabulary_size: int = Field(8192, ge=300)
    """The most entries in the tokenizer that is trained on your texts for a random encoder."""
    tokenizer: str | None = None
    """A tokenizer.json for a random encoder to use instead."""


class TuningSettings(Section):
    image_blocks: Annotated[int | None, Formerly(0)] = Field(None, ge=0)
    """How many of a frozen X-encoder's last blocks train, from cached activations. A batch then counts images.
    By default 2 for a pretrained transformer on captions, and otherwise none."""
    text_blocks: Annotated[int, Formerly(0)] = Field(0, ge=0)
    """Likewise for the Y-encoder."""
    lr: Annotated[float, Formerly(1e-4)] = Field(1e-4, gt=0)
    """The peak learning rate of those blocks."""
    token_share: Annotated[float, Formerly(0.25)] = Field(0.25, gt=0, le=1)
    """The share of an image's patches that a step sees."""
    blends: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Formerly([])] = Field([])
    """After the last step, validation also tries these shares of the trained weights, with the rest from step 0."""
    correct_hubs: Annotated[bool, Formerly(False)] = False
    """After the last step, validation also tries a correction for images and texts that match too many others."""
    cache_gigabytes: Annotated[float, Formerly(8.0)] = Field(8.0, ge=0)
    """The most disk that a split's image activations take. Those of further images are computed at each use."""


class PredictorSettings(Section):
    mlp_width: int = Field(1024, ge=1)
    """The width of the two MLPs that correct the image's pooled vector and the text's."""
    width: int = Field(128, ge=1)
    """The width of the predictor's transformer."""
    layers: int = Field(2, ge=0)
    """Its depth."""
    heads: int = Field(4, ge=1)
    """Its attention heads."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the visual tokens that it reads."""
    noise: float | None = Field(None, ge=0)
    """A random shift of cached features, as a share of their spread, in place of augmentation. More for less data."""


class QuestionSettings(Section):
    max_tokens: int = Field(32, ge=1)
    """How many of a question's tokens the predictor reads one by one. It also gets a vector for the whole."""
    captions: AbsolutePath = None
    """Captioned images to mix in with the questions, so that search is learned or not forgotten."""


class DecoderSettings(Section):
    enabled: bool = False
    """Train the Y-decoder, which writes captions and free answers. A finished run can add it on resuming."""
    width: int = Field(256, ge=1)
    """The width of its transformer."""
    layers: int = Field(2, ge=1)
    """Its depth."""
    heads: int = Field(4, ge=1)
    """Its attention heads."""
    max_tokens: int = Field(48, ge=1)
    """The longest text that it learns and writes."""
    beams: int = Field(3, ge=1)
    """The beams of its search."""
    noise: float = Field(0.8, ge=0)
    """The length of the noise on each unit vector in training, since new images give rougher vectors."""
    batch_size: int = Field(64, ge=1)
    """Texts in one update."""
    lr: float = Field(1.5e-3, gt=0)
    """Its peak learning rate."""
    epochs: float = Field(4, gt=0)
    """Passes over the texts. Small data gets more, and a shortened main stage shortens this one alike."""
    steps: int | None = Field(None, ge=1)
    """The length of its schedule, in place of `epochs`."""


class VLJepaLossSettings(Section):
    temperature: float | None = Field(None, gt=0)
    """InfoNCE's starting temperature, which is then learned. By default the encoders' own, or 0.06."""


class VLJepaTrainSettings(TrainSettings):
    max_images: int | None = Field(None, ge=2)
    """Train on a seeded sample of so many images. A time budget sets it where all would not fit."""


class VLJepaEvalSettings(EvalSettings):
    max_images: int | None = Field(None, ge=1)
    """Measure on a seeded sample of so many images, likewise."""
    gallery_images: Annotated[int | None, Formerly(None)] = Field(5000, ge=20)
    """Recall is among at most so many images. More are dealt into equal galleries, and the figure is over all."""
    retained: Annotated[AbsolutePath, Formerly(None)] = None
    """Other captioned images, of the kind that the model should not forget. They add `retained_recall`."""


class ModelSettings(NamedTuple):
    """The sections that say which model to build."""

    model: str | None
    x_encoder: XEncoderSettings
    y_encoder: YEncoderSettings
    predictor: PredictorSettings
    questions: QuestionSettings


class VLJepaSettings(Settings):
    x_encoder: XEncoderSettings = XEncoderSettings()
    y_encoder: YEncoderSettings = YEncoderSettings()
    tuning: TuningSettings = TuningSettings()
    predictor: PredictorSettings = PredictorSettings()
    questions: QuestionSettings = QuestionSettings()
    decoder: DecoderSettings = DecoderSettings()
    loss: VLJepaLossSettings = VLJepaLossSettings()
    train: VLJepaTrainSettings = VLJepaTrainSettings()
    eval: VLJepaEvalSettings = VLJepaEvalSettings()

    @property
    def of_model(self) -> ModelSettings:
        return ModelSettings(self.model, self.x_encoder, self.y_encoder, self.predictor, self.questions)

    def unused_sections(self) -> tuple[str, ...]:
        return () if self.decoder.enabled else ("decoder.",)

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> "VLJepaSettings":
        for name in ("x_encoder", "y_encoder", "predictor", "decoder"):
            part = getattr(self, name)
            if part.width % part.heads:
                raise ValueError(f"{name}.width ({part.width}) must be a multiple of {name}.heads ({part.heads}).")
        return self
