"""What a dino step costs in time and memory, from the architectures alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from burnish.hardware import Machine, matrix_rate
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.weights import on_meta
from burnish.planning.footprint import CPU_ACTIVATION_BYTES, Footprint, count_parameters
from burnish.recipes.dino.data import GLOBAL_CROPS, Sides, resolutions
from burnish.recipes.dino.settings import MethodSettings

_STEP_OVERHEAD = 1.15  # the optimizer, the moving average, augmentation and the monitors
_COPIES_OF_THE_LOGITS = 5  # the student's, their softmax, the targets, a product and a gradient


@dataclass(frozen=True)
class DinoStep:
    settings: MethodSettings
    student: Architecture
    distilled: Architecture | None
    gram_teacher: Architecture | None
    machine: Machine

    def flops(self, images: int, micro_batch: int | None) -> float:
        settings, student = self.settings, self.student
        teacher, gram_teacher = self.distilled or student, self.gram_teacher or student
        masked = settings.ibot.mask_probability if settings.ibot.weight else 0.0
        anchored = (settings.gram.weight > 0) * (1 - settings.gram.start_share)
        anchored *= 1 - masked if settings.gram.crops == "unmasked" else 1
        is_split = (micro_batch or images) < images
        passes = (3 + (is_split and settings.koleo.weight > 0)) * (1 - student.drop_path_rate)
        total = 0.0
        for sides, odds in resolutions(settings):
            local = settings.crops.local_count * student.flops(sides.local_crop)
            crops = GLOBAL_CROPS * student.flops(sides.global_crop) + local
            frozen = teacher.flops(sides.global_crop) + anchored * gram_teacher.flops(sides.gram_crop)
            total += odds * (passes * crops + GLOBAL_CROPS * frozen)
        return _STEP_OVERHEAD * images * total

    def cpu_micro_batch(self, batch: int) -> int | None:
        student, ibot = self.student, self.settings.ibot
        tokens = max(self._tokens(sides) for sides, _ in resolutions(self.settings))
        values = student.depth * ((10 if student.pos_embed_grid else 12) * student.embed_dim + self._hidden)
        masked = ibot.mask_probability * ibot.mask_ratio[1] if ibot.weight else 0
        each_token = values * (4 if self.machine.precision == "fp32" else 2.5) + 16 * masked * (ibot.prototypes or 0)
        fitting = max(1, int(CPU_ACTIVATION_BYTES / (tokens * each_token)))
        return fitting if fitting < batch else None

    def footprint(self, batch: int, micro_batch: int | None) -> Footprint:
        settings, student, width, ibot = self.settings, self.student, self.student.embed_dim, self.settings.ibot
        network = on_meta(student)
        backbone, block = count_parameters(network), count_parameters(network.blocks[0])
        widths = ([width, *head.hidden, head.bottleneck, head.prototypes or 0] for head in settings.heads.values())
        heads = sum(inputs * outputs for layers in widths for inputs, outputs in pairwise(layers))
        following = backbone + heads + (count_parameters(on_meta(self.distilled)) + heads if self.distilled else 0)
        if settings.gram.weight:
            anchor = count_parameters(on_meta(self.gram_teacher)) if self.gram_teacher else backbone
            following += anchor * (2 if settings.gram.refresh_every else 1)
        keeps_start = self.machine.shards == 1 and not (settings.gram.weight and self.gram_teacher is None)

        sides = max(sides for sides, _ in resolutions(settings))
        tokens, patches = self._tokens(sides), (sides.global_crop // student.patch_size) ** 2
        # A block that drops paths runs on fewer samples, and keeps more copies of the stream for those.
        in_a_block = ((9 if student.pos_embed_grid else 11) + 4 * bool(student.drop_path_rate)) * width + self._hidden
        masked = GLOBAL_CROPS * patches * ibot.mask_probability * sum(ibot.mask_ratio) / 2 * bool(ibot.weight)
        in_heads = sum(
            rows * (_COPIES_OF_THE_LOGITS * (head.prototypes or 0) + 2 * sum(head.hidden))
            for rows, head in ((GLOBAL_CROPS + settings.crops.local_count, settings.dino), (masked, ibot))
        )
        share = -(-batch // self.machine.world_size)
        return Footprint(
            trained=backbone + heads,
            step_flops=self.flops(share, micro_batch) * batch / share,
            following=following,
            frozen=backbone * keeps_start,
            released=backbone,
            evaluated=backbone,
            blocks=student.depth,
            block=block,
            outside_blocks=2 * (heads + backbone - student.depth * block),
            block_activations=4 * tokens * student.depth * in_a_block * (1 - student.drop_path_rate),
            block_inputs=4 * tokens * student.depth * width,
            other_activations=4 * (in_heads + tokens * (4 * width + 6 * student.patch_size**2)),
            cpu_micro_batch=self.cpu_micro_batch(batch),
        )

    def one_block(self, side: int) -> tuple[Callable[[], float], float]:
        """Work that is quick to time, whatever the model's size: one block, forwards and backwards. With its FLOPs."""
        machine, block = self.machine, replace(self.student, depth=1, drop_path_rate=0.0)
        images = max(1, round(min(256, matrix_rate(machine) * 0.03 / block.flops(side))))
        with torch.random.fork_rng(devices=[]):
            model = on_meta(block).initialise().to(machine.device).eval()
            pixels = torch.randn(images, 3, side, side).to(machine.device)

        def work() -> float:
            with machine.autocast():
                total = model(pixels).patches.float().square().sum()
            with machine.products():
                total.backward()
            return total.item()

        return work, 3 * images * block.flops(side)

    @property
    def _hidden(self) -> int:
        return (4 if self.student.ffn_layer == "swiglu" else 2) * self.student.ffn_hidden

    def _tokens(self, sides: Sides) -> int:
        """Of all the crops of one image."""
        each = [self.student.prefix_tokens + (side // self.student.patch_size) ** 2 for side in sides]
        return GLOBAL_CROPS * each[0] + self.settings.crops.local_count * each[1]
