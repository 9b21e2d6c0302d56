"""The models that a run starts from, and the task that is built around them."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from burnish.config.vit import ViTSettings
from burnish.console import say
from burnish.data.order import derive_seed, generator
from burnish.data.preprocessing import Preprocessing, preprocessing_of
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.encoder import EmbeddingPass, Encoder, Picture
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.build import announce
from burnish.models.vit.heads import PrototypeHead, stored_head
from burnish.models.vit.loading import read_checkpoint
from burnish.models.vit.network import VisionTransformer
from burnish.models.vit.sizes import resolve_architecture
from burnish.models.vit.weights import on_meta
from burnish.recipes.dino.settings import CropSettings
from burnish.recipes.dino.task import DinoTask, Frozen, Network, Schedules

_PATCHES_KEPT = 8
_HEADS = ("dino_head", "ibot_head")


@dataclass
class StartingModel:
    """A frozen backbone with what came with it. Random weights are drawn only when they are first needed."""

    name: str | None
    network: VisionTransformer
    preprocessing: Preprocessing
    heads: dict[str, PrototypeHead]
    machine: Machine
    seed: int = 0
    _encoders: dict[int | None, Encoder] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, options: ViTSettings, machine: Machine) -> "StartingModel":
        weights = read_checkpoint(name, options)
        heads = {part: head for part in _HEADS if (head := stored_head(weights.heads, part, name))}
        weights.heads = {key: tensor for key, tensor in weights.heads.items() if not key.startswith(_HEADS)}
        announce(weights, name)
        preprocessing = preprocessing_of(weights.folder) if weights.folder else None
        if preprocessing is None:
            say(f"{name} does not say how to prepare images, so burnish assumes 224 px and ImageNet's normalisation.")
        network = weights.model().requires_grad_(False)
        return cls(name, network, preprocessing or Preprocessing(256, 224), heads, machine)

    @classmethod
    def to_start(
        cls, name: str | None, options: ViTSettings, crops: CropSettings, seed: int, machine: Machine
    ) -> "StartingModel":
        if name:
            source = cls.read(name, options, machine)
        else:
            network = on_meta(resolve_architecture(options)).requires_grad_(False).eval()
            source = cls(None, network, Preprocessing(256, 224), {}, machine, seed)
        own = source.preprocessing
        source.preprocessing = replace(own, mean=crops.mean or own.mean, std=crops.std or own.std)
        return source

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    def ready(self) -> VisionTransformer:
        if self.network.cls_token.is_meta:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(self.seed, "backbone"))
                self.network.initialise()
        return self.network.to(self.machine.device)

    def let_go(self) -> None:
        """Give up the whole weights, for good."""
        self.network = on_meta(self.architecture)
        self._encoders.clear()

    def at(self, side: int | None) -> Preprocessing:
        """The image's whole middle square at `side` pixels; with no side, the model's own preprocessing."""
        own = self.preprocessing
        return own if side is None else Preprocessing(side, side, mean=own.mean, std=own.std, intensity=own.intensity)

    def encoder(self, side: int | None) -> Encoder:
        if side not in self._encoders:
            self._encoders[side] = Encoder(self.ready(), self.at(side), self.machine, self.name)
        return self._encoders[side]

    def some_tokens(self, pictures: list[Picture], side: int) -> dict[str, Tensor]:
        """What each head would see: every picture's class token, and a few of its patch tokens."""
        encoder, patches = self.encoder(side), (side // self.architecture.patch_size) ** 2
        whole = encoder.image_pass(encoder.network)

        def batched(some: Sequence[Picture]) -> Iterator[tuple[Tensor, Tensor]]:
            draws = (generator("patches", each.digest).integers(patches, size=_PATCHES_KEPT).tolist() for each in some)
            for (pixels,) in whole.batched([each.path for each in some]):
                yield pixels, torch.tensor(list(islice(draws, len(pixels))))

        def chosen(pixels: Tensor, kept: Tensor) -> Tensor:
            tokens = whole.function(pixels)
            return torch.cat([tokens.cls[:, None], tokens.patches.take_along_dim(kept[..., None], dim=1)], dim=1)

        embedding = EmbeddingPass(chosen, batched, encoder.machine)
        if self.name is None:
            rows = torch.cat(list(embedding.batches(pictures))).float().cpu()
        else:
            cache = encoder.cache("class token and some patches", (1 + _PATCHES_KEPT,))
            rows = embedding.cached_rows(pictures, [each.key for each in pictures], cache, "Starting the heads")[:]
        return {"dino_head": rows[:, 0], "ibot_head": rows[:, 1:].transpose(0, 1).flatten(0, 1)}


def check_teachers(
    start: StartingModel, distilled: StartingModel | None, gram: StartingModel | None, *, refreshes_gram: bool
) -> None:
    if distilled and distilled.architecture.patch_size != start.architecture.patch_size:
        raise InputError(
            f"teacher.distil_from: {distilled.name} has patches of {distilled.architecture.patch_size} px, and the "
            f"student of {start.architecture.patch_size}. Choose a teacher with the student's patch size."
        )
    if gram and refreshes_gram and _shapes(gram) != _shapes(start):
        raise InputError(
            f"gram.teacher: {gram.name} has another architecture than the student, so it cannot be refreshed from the "
            "teacher. Leave out gram.refresh_every."
        )


def build_task(
    schedules: Schedules,
    start: StartingModel,
    distilled: StartingModel | None,
    gram: StartingModel | None,
    pictures: list[Picture],
    seed: int,
) -> DinoTask:
    """`pictures` are training images, from which the heads and their queues start."""
    settings, teacher, machine = schedules.settings, distilled or start, start.machine
    assert settings.crops.global_size
    seen = teacher.some_tokens(pictures, settings.crops.global_size) if settings.starts_from_tokens else {}
    student_sees = start.some_tokens(pictures, settings.crops.global_size) if seen and distilled else seen
    torch.manual_seed(derive_seed(seed, "heads"))

    teacher_heads, student_heads, queues = {}, {}, {}
    for name, options in settings.heads.items():
        head = teacher.heads.get(name)
        if head is None:
            assert options.prototypes
            head = PrototypeHead(
                [teacher.architecture.embed_dim, *options.hidden, options.bottleneck], options.prototypes
            )
            if not options.hidden:
                head.start_from(seen[name])
        with torch.no_grad():
            queues[name] = head(seen[name][: options.queue]) if options.queue else torch.zeros(0, head.widths[-1])
        teacher_heads[name] = student_heads[name] = head
        if distilled:
            student_heads[name] = PrototypeHead(
                [start.architecture.embed_dim, *head.widths[1:]], len(head.last_layer.weight)
            )
            student_heads[name].imitate(head, (student_sees[name], seen[name]) if seen else None)

    def network(source: StartingModel, backbone: VisionTransformer, heads: dict[str, PrototypeHead]) -> Network:
        return Network(backbone, heads["dino_head"], heads.get("ibot_head"), source.preprocessing).to(machine.device)

    frozen = Frozen()
    if distilled:
        frozen.teacher = network(distilled, distilled.ready(), teacher_heads).requires_grad_(False).eval()
    if settings.gram.weight:
        frozen.gram_teacher, frozen.gram_pixels = (gram or start).ready(), (gram or start).preprocessing
    if machine.shards == 1:
        student = network(start, deepcopy(start.ready()).requires_grad_(True), student_heads)
        return DinoTask(student, frozen, queues, schedules, machine, is_pretrained=bool(start.name)).to(machine.device)
    # Student and teacher get their memory once they are sharded.
    student = Network(
        on_meta(start.architecture), student_heads["dino_head"], student_heads.get("ibot_head"), start.preprocessing
    )
    task = DinoTask(student, frozen, queues, schedules, machine, is_pretrained=bool(start.name))
    task.unloaded = start.ready().state_dict()
    return task


def _shapes(source: StartingModel) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in source.network.state_dict().items()}
