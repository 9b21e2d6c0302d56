"""The settings of the dino recipe. The defaults are those of the preset `adapt`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from burnish.config.shared import EvalSettings, Formerly, Section, Settings, TrainSettings
from burnish.config.vit import ViTSettings


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the smaller bound comes first")
    return bounds


Share = Annotated[float, Field(ge=0, le=1)]
ShareRange = Annotated[tuple[Share, Share], AfterValidator(_rising)]


class CropSettings(Section):
    global_size: int | None = Field(None, ge=1)
    """The side of the two global crops, and the release's input size. By default it follows the data's resolution."""
    local_size: int | None = Field(None, ge=1)
    """The side of the local crops. By default half that."""
    local_count: int = Field(2, ge=0)
    """Local crops for each image."""
    global_area: ShareRange = (0.32, 1.0)
    """The share of the image that a global crop covers."""
    local_area: ShareRange = (0.08, 0.32)
    """The share that a local crop covers."""
    token_share: Annotated[float, Formerly(1.0)] = Field(0.5, gt=0, le=1)
    """The share of a global crop's patches that the student sees. The teachers see all."""
    mixed: list[tuple[PositiveInt, PositiveInt, PositiveInt, PositiveFloat]] = Field([])
    """Mixed resolutions: each step draws one of these [global side, local side, Gram side, weight]."""
    flip: bool = True
    """Mirror half the crops."""
    upright: bool | None = None
    """Whether images have a top and a bottom. If not, crops are turned too. By default the starting model tells."""
    jitter: tuple[Share, Share, Share, Share] = (0.2, 0.2, 0.1, 0.03)
    """The largest change of brightness, contrast, saturation and hue."""
    jitter_probability: Share = 0.8
    """The share of crops whose colours change."""
    greyscale_probability: Share = 0.0
    """The share of crops that lose their colour."""
    blur_probability: tuple[Share, Share, Share] = (0.0, 0.0, 0.0)
    """The share that is blurred, of the first global crops, the second, and the local ones."""
    solarise_probability: Share = 0.0
    """The share of the second global crops that is solarised."""
    mean: tuple[float, float, float] | None = None
    """The normalisation's mean. By default the starting model's, or else ImageNet's."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Its standard deviation, likewise."""


class DinoHeadSettings(Section):
    weight: float = Field(1.0, ge=0)
    """The loss's weight."""
    hidden: list[PositiveInt] = Field([])
    """The widths of the head's hidden layers. A head with none starts from the data; any other starts from noise."""
    bottleneck: int = Field(128, ge=1)
    """The width at which the head meets its prototypes."""
    prototypes: int | None = Field(None, ge=2)
    """How many prototypes there are. By default 256, or fewer for small data."""
    queue: int = Field(1024, ge=0)
    """At most so many recent teacher outputs are balanced together with each batch, so that a small batch is enough.
    The queue holds no more than one for each image that the heads start from, of which there are up to 1,024."""


class PatchHeadSettings(DinoHeadSettings):
    weight: float = Field(0.25, ge=0)
    """The loss's weight. 0 turns masking off."""
    queue: int = Field(4096, ge=0)
    """At most so many recent teacher outputs are balanced together with each batch's masked patches.
    The queue holds no more than eight for each image that the heads start from, of which there are up to 1,024."""
    mask_probability: Share = 0.5
    """The share of global crops that get a mask."""
    mask_ratio: ShareRange = (0.1, 0.3)
    """The share of its patches that a mask hides."""


class KoLeoSettings(Section):
    weight: float = Field(0.0, ge=0)
    """The weight of the loss that spreads a batch's class tokens apart."""


class GramSettings(Section):
    weight: float = Field(20.0, ge=0)
    """The weight of the loss that holds the similarities between patches to those of the Gram teacher."""
    teacher: str | None = None
    """The Gram teacher. By default the teacher as it is when this loss starts."""
    size: int | None = Field(None, ge=1)
    """The side at which it sees the global crops. By default the student's."""
    crops: Literal["all", "unmasked"] = "unmasked"
    """The global crops that it anchors."""
    start_share: Share = 0.0
    """The share of the steps that pass before this loss starts."""
    ramp_steps: int = Field(0, ge=0)
    """The steps over which its weight then rises."""
    local_weight: float = Field(1.0, ge=0)
    """The factor that the local crops' DINO loss reaches over the same steps."""
    refresh_every: int | None = Field(None, ge=1)
    """Steps after which the Gram teacher becomes a copy of the teacher. By default it never does."""
    refreshes: int = Field(3, ge=1)
    """How many times that happens."""


class TeacherSettings(Section):
    momentum: tuple[Share, Share] | None = None
    """The moving average's momentum at the start and at the end. By default it spans a sixth of the run."""
    temperature: tuple[PositiveFloat, PositiveFloat] = (0.05, 0.05)
    """The targets' temperature before and after its warm-up."""
    temperature_warmup_share: Share = 0.3
    """The share of the steps over which it changes."""
    student_temperature: float = Field(0.1, gt=0)
    """The temperature of the student's predictions."""
    distil_from: str | None = None
    """A frozen model, usually a larger one, that gives the targets in place of the moving average."""


class DinoTrainSettings(TrainSettings):
    lr_scaling: Literal["none", "sqrt", "linear"] = "none"
    """Multiply the learning rate by 4 * sqrt(batch / 1024), or by batch / 256."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Each block's learning rate over that of the block above it."""
    patch_embed_lr_scale: float = Field(1.0, ge=0)
    """A further factor for the patch embedding."""
    head_lr_scale: float = Field(10.0, ge=0)
    """The heads' learning rate over the last block's."""
    freeze_prototypes_share: Share = 0.0
    """The share of the steps for which the prototypes stand still."""
    final_weight_decay: float | None = Field(None, ge=0)
    """The weight decay at the end, reached along a cosine. By default it does not change."""


class DinoEvalSettings(EvalSettings):
    start_size: PositiveInt | Literal["own"] | None = None
    """The side at which the starting model is measured, or its own preprocessing. By default what suits it best."""
    bank_images: int | None = Field(None, ge=2)
    """The most training images that kNN and the linear probe learn from. By default 20,000."""
    val_images: int | None = Field(None, ge=1)
    """The most images of a split that are scored. By default 10,000."""
    quick_images: int | None = Field(None, ge=2)
    """The same two bounds for the validations during training. By default 500 each."""


@dataclass(frozen=True)
class MethodSettings:
    """The sections that define the crops and the losses."""

    crops: CropSettings
    dino: DinoHeadSettings
    ibot: PatchHeadSettings
    koleo: KoLeoSettings
    gram: GramSettings
    teacher: TeacherSettings

    @property
    def heads(self) -> dict[str, DinoHeadSettings]:
        return {"dino_head": self.dino, **({"ibot_head": self.ibot} if self.ibot.weight else {})}

    @property
    def starts_from_tokens(self) -> bool:
        return any(head.queue or not head.hidden for head in self.heads.values())


class DinoSettings(Settings):
    vit: ViTSettings = ViTSettings()
    crops: CropSettings = CropSettings()
    dino: DinoHeadSettings = DinoHeadSettings()
    ibot: PatchHeadSettings = PatchHeadSettings()
    koleo: KoLeoSettings = KoLeoSettings()
    gram: GramSettings = GramSettings()
    teacher: TeacherSettings = TeacherSettings()
    train: DinoTrainSettings = DinoTrainSettings(batch_size=24, lr=3e-5, weight_decay=0, warmup_share=0.07, clip=3)
    eval: DinoEvalSettings = DinoEvalSettings()

    @property
    def method(self) -> MethodSettings:
        return MethodSettings(self.crops, self.dino, self.ibot, self.koleo, self.gram, self.teacher)

    @model_validator(mode="after")
    def _parts_agree(self) -> "DinoSettings":
        masks_all = self.ibot.weight > 0 and self.ibot.mask_probability == 1
        if self.gram.weight and self.gram.crops == "unmasked" and masks_all:
            raise ValueError("ibot.mask_probability is 1, so no crop is left unmasked: set gram.crops to all.")
        if self.train.final_weight_decay and not self.train.weight_decay:
            raise ValueError("train.final_weight_decay needs a train.weight_decay above 0 to start from.")
        return self
