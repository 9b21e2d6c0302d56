"""What a run's parts cost in time and memory, from the architecture and this machine's speed."""

import time
from dataclasses import replace

import torch

from burnish.hardware import Machine, matrix_rate
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.weights import on_meta
from burnish.recipes.dino.data import GLOBAL_CROPS, resolutions
from burnish.recipes.dino.settings import DinoSettings

_SHARE_OF_MATRIX_RATE = 0.6
_STEP_OVERHEAD = 1.15  # the optimizer, the moving average, augmentation and the monitors
_CPU_ACTIVATION_BYTES = 1.5e9


def expected_rate(machine: Machine) -> float:
    return _SHARE_OF_MATRIX_RATE * matrix_rate(machine)


def measured_rate(architecture: Architecture, side: int, machine: Machine) -> float:
    """FLOP/s of one block, forwards and backwards, as the machine is now. A time budget needs more than a guess."""
    block = replace(architecture, depth=1, drop_path_rate=0.0)
    images = max(1, round(min(256, matrix_rate(machine) * 0.03 / block.flops(side))))
    seconds = []
    with torch.random.fork_rng(devices=[]):
        model = on_meta(block).initialise().to(machine.device).eval()
        pixels = torch.randn(images, 3, side, side).to(machine.device)
    for _ in range(5):
        started = time.perf_counter()
        with machine.autocast():
            total = model(pixels).patches.float().square().sum()
        with machine.products():
            total.backward()
        total.item()  # waits for an accelerator
        seconds.append(time.perf_counter() - started)
    return 3 * images * block.flops(side) / (sum(seconds[1:]) / 4)


def step_flops(
    settings: DinoSettings, images: int, student: Architecture, teacher: Architecture, gram: Architecture
) -> float:
    masked = settings.ibot.mask_probability if settings.ibot.weight else 0.0
    anchored = (settings.gram.weight > 0) * (1 - settings.gram.start_share)
    anchored *= 1 - masked if settings.gram.crops == "unmasked" else 1
    is_split = (settings.train.micro_batch_size or images) < images
    passes = (3 + (is_split and settings.koleo.weight > 0)) * (1 - student.drop_path_rate)
    total = 0.0
    for sides, odds in resolutions(settings):
        crops = GLOBAL_CROPS * student.flops(sides.global_crop) + settings.crops.local_count * student.flops(
            sides.local_crop
        )
        frozen = teacher.flops(sides.global_crop) + anchored * gram.flops(sides.gram_crop)
        total += odds * (passes * crops + GLOBAL_CROPS * frozen)
    return _STEP_OVERHEAD * images * total


def images_that_fit(settings: DinoSettings, student: Architecture, machine: Machine) -> int:
    """The largest micro-batch whose activations fit in 1.5 GB, or in half of a CUDA device."""
    patch, local_count = student.patch_size, settings.crops.local_count
    tokens = max(
        GLOBAL_CROPS * (student.prefix_tokens + (sides.global_crop // patch) ** 2)
        + local_count * (student.prefix_tokens + (sides.local_crop // patch) ** 2)
        for sides, _ in resolutions(settings)
    )
    kept_hidden = (4 if student.ffn_layer == "swiglu" else 2) * student.ffn_hidden
    values = student.depth * ((10 if student.pos_embed_grid else 12) * student.embed_dim + kept_hidden)
    masked = settings.ibot.mask_probability * settings.ibot.mask_ratio[1] if settings.ibot.weight else 0
    each = tokens * (
        values * (4 if machine.precision == "fp32" else 2.5) + 16 * masked * (settings.ibot.prototypes or 0)
    )
    on_cuda = machine.device.type == "cuda"
    room = torch.cuda.get_device_properties(machine.device).total_memory / 2 if on_cuda else _CPU_ACTIVATION_BYTES
    return max(1, int(room / each))
