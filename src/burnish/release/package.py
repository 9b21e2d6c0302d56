"""What a recipe hands to `release`: how to write the model, what to feed it, and what must come out."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from burnish.data.preprocessing import Preprocessing

Outputs = dict[str, Tensor | list[str]]


@dataclass
class Probes:
    """Raw inputs. They ship inside the release, so they are made up, and never taken from the user's data."""

    images: list[Path]
    texts: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    """JSON for the runner, such as target texts or a second image size."""


@dataclass
class Expectation:
    runner: str
    probes: Probes
    outputs: Outputs
    tolerances: dict[str, float]
    reference: str
    """What computed the outputs, in words."""


@dataclass
class SpotCheck:
    """A few validation examples, and what a model gave for them when the run measured it. They stay in the run."""

    examples: Probes
    """The raw files and texts, as the package's runner takes them. The package's own options are added."""
    outputs: Outputs
    """Under some of the runner's names, a row for each example. Prefer vectors or scores to what is chosen by them."""
    tolerance: float | None = None
    """How far a row may move, as a share of the usual row's length. By default it goes by the run's precision."""
    as_files: bool = False
    """Give the runner the very files, even turned or large ones, since its processor reads them as the run did."""
    of_other_steps: list[Outputs] = field(default_factory=list)
    """What the run's other measured weights gave for the same examples. The run fills it in."""


@dataclass
class Card:
    """The recipe's part of the model card. The data's size, the settings and the figures are added to it."""

    summary: str
    snippet: str
    """Python that runs as it stands, once `path` is set to the release and `photo.jpg` exists."""
    pipeline_tag: str
    """The task, by the Hub's name for it."""
    base_models: list[str]
    tags: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    library: str = "transformers"
    needs: tuple[str, ...] = ("transformers", "torch", "torchvision", "pillow")
    """The packages that the snippet runs with."""
    in_pipeline: bool = True
    """Whether `transformers.pipeline` does the task with this release. If not, the card declares none."""


@dataclass
class KeptInFloat:
    """The layers of an int8 model that are not wholly so."""

    products: list[str] = field(default_factory=list)
    """Their weights are stored in int8, and multiplied in float."""
    weights: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{len(self.weights)} layers stay in float, and {len(self.products)} more compute in it"


class Quantiser(Protocol):
    outputs: tuple[str, ...]
    """Those of the runner by which int8 is compared with fp32."""

    def attempts(self, folder: Path) -> Iterator[KeptInFloat]:
        """Replace the fp32 weights in `folder` with int8 ones. Each further attempt rounds less."""

    def seconds(self, folder: Path) -> float:
        """What one input takes, with the weights that are there now."""


@dataclass
class Package:
    runner: str
    """The name of the program, in `release/runners/` or the recipe's own, that loads the folder as a user would."""
    write: Callable[[Path], None]
    """Write the model and its processor into an empty folder."""
    reference: Callable[[Probes, torch.dtype], Outputs]
    """The trained model's outputs from the raw probes, on the CPU, by code that shares no conversion with `write`.

    It is called with float32 and with float64, and their difference sets each tolerance. Integers and texts must match
    exactly. Outputs are listed in the order in which they are computed, so the first to differ shows the cause.
    """
    card: Card | str
    """Or a finished card's text, in which only the verification is renewed."""
    texts: list[str] = field(default_factory=list)
    """Probe texts. The probe images are drawn by `release`."""
    uses_images: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    reference_name: str = "the trained model on cpu in fp32"
    assumptions: list[str] = field(default_factory=list)
    """What the source could not tell. Both sides share these, so no check can catch a wrong one."""
    source: dict[str, Any] | None = None
    """What was known of the source beyond its tensors, for a later check against it."""
    recipe: str | None = None
    """The recipe whose loader opens the release. A run fills in its own."""
    stored: Expectation | None = None
    """An earlier release's probes, outputs and tolerances, in place of calls to `reference`."""
    spot_check: SpotCheck | None = None
    """Filled in from the run, like the next."""
    not_checked: str = ""
    """Why a run's model has no `spot_check`, as a sentence."""
    quantiser: Quantiser | None = None
    """For `--dtype int8`."""
    converted_from: Path | None = None
    """The release that this is another format of. The card repeats its figures."""


@dataclass(frozen=True)
class Origin:
    """What a run knows of its checkpoints, beyond their tensors."""

    preprocessing: Preprocessing
    backbone: str | Path | None = None
    """Where the backbone is, if the checkpoints hold only a head."""
    vit: dict[str, Any] = field(default_factory=dict)
    """What the run was told of that backbone."""
    at_start: Preprocessing | None = None
    """That of step 0, where the starting model was measured with another."""


@dataclass(frozen=True)
class KeptCheckpoint:
    """A checkpoint, with what its run kept for releasing it."""

    settings: Any
    """The run's own."""
    folder: Path
    """As `Recipe.keep` filled it, before the checkpoint's stage."""
    weights: dict[str, Tensor]
    """The state of the stage's task, together with the picked states of the stages before it."""
    release: Path | None
    """The run's release, if it has one yet."""


# Wide, tall and square, with odd sides, so that a wrong resize or crop shows.
_PICTURES = [("wide.png", (331, 187), "RGB"), ("tall.jpg", (151, 263), "RGB"), ("grey.png", (96, 96), "L")]


def draw_probe_images(folder: Path) -> list[Path]:
    random = np.random.default_rng(0)
    for name, size, mode in _PICTURES:
        image = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size)
        pen = ImageDraw.Draw(image)
        for shape in (pen.ellipse, pen.rectangle, pen.line) * 6:  # sharp edges tell resampling filters apart
            (left, top), (right, bottom) = np.sort(random.integers(size, size=(2, 2)), axis=0).tolist()
            shape((left, top, right, bottom), fill=tuple(random.integers(256, size=3).tolist()))
        image.convert(mode).save(folder / name)
    return [folder / name for name, _, _ in _PICTURES]


def drawn_pixels(preprocessing: Preprocessing) -> Tensor:
    """The probe images as a normalised batch, to export a model with."""
    with tempfile.TemporaryDirectory() as folder:
        return preprocessing.normalised(torch.stack(list(map(preprocessing.load, draw_probe_images(Path(folder))))))
