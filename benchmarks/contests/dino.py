"""DINOv2's method (DINO, iBOT and KoLeo) on a ViT-S/14 with random weights, at a laptop's crop and batch sizes.

The clock includes decoding and augmentation, and leaves out start-up and the first step.
"""

import shutil
from functools import partial

import burnish
from burnish.models import build_student_teacher

from .contest import Contest, Result, step_times

BATCH, GLOBAL_SIDE, LOCAL_SIDE, LOCAL_CROPS = 24, 112, 56, 4
HIDDEN, BOTTLENECK, PROTOTYPES = 2048, 256, 4096
WARM_UP = 1
IN_BF16 = "LightlyTrain's dinov2: bf16, its own choice of workers"


def tiles(options, split="train", count=None):
    """By default whole batches, and enough that no epoch ends on the clock."""
    folder, count = options.scratch / split, count or BATCH * (options.steps + WARM_UP + 2)
    folder.mkdir()
    for path in sorted((options.data / "eurosat" / split).rglob("*.jpg"))[:count]:
        shutil.copy(path, folder)
    return folder


def flops_per_image():
    """Backbones and heads. Half the global crops are masked, on three tenths of their patches."""
    architecture = build_student_teacher("dinov2_vits14")[0].architecture
    head = 2 * (architecture.embed_dim * HIDDEN + HIDDEN**2 + HIDDEN * BOTTLENECK + BOTTLENECK * PROTOTYPES)
    shared = 2 * architecture.flops(GLOBAL_SIDE) + head * (2 + 0.3 * (GLOBAL_SIDE // 14) ** 2)
    return 4 * shared + 3 * LOCAL_CROPS * (architecture.flops(LOCAL_SIDE) + head)


def rate(times, flops=None):
    return Result(times[-1] - times[WARM_UP - 1], BATCH * (len(times) - WARM_UP), flops)


def with_burnish(options):
    heads = {"hidden": [HIDDEN, HIDDEN], "bottleneck": BOTTLENECK, "prototypes": PROTOTYPES}
    settings = {
        "vit": {"arch": "dinov2_vits14", "drop_path_rate": 0},
        "crops": {"global_size": GLOBAL_SIDE, "local_size": LOCAL_SIDE, "local_count": LOCAL_CROPS},
        "dino": heads,
        "ibot": heads,
        "train": {"batch_size": BATCH, "micro_batch_size": BATCH, "device": "cpu"},
    }
    with step_times(WARM_UP + options.steps) as times:
        burnish.train(
            tiles(options), options.scratch / "run", val=tiles(options, "val", 4), preset="scratch", settings=settings
        )
    return rate(times, flops_per_image())


def with_lightly_train(precision, options):
    import lightly_train

    with step_times(WARM_UP + options.steps) as times:
        lightly_train.pretrain(
            out=options.scratch / "run",
            data=tiles(options),
            model="dinov2/vits14-noreg-notpretrained",
            model_args={"drop_path_rate": 0.0},
            method="dinov2",
            method_args={
                "hidden_dim": HIDDEN,
                "dino_bottleneck_dim": BOTTLENECK,
                "ibot_bottleneck_dim": BOTTLENECK,
                "output_dim": PROTOTYPES,
                "ibot_separate_head": True,
                "center_method": "sinkhorn_knopp",
            },
            transform_args={
                "image_size": (GLOBAL_SIDE, GLOBAL_SIDE),
                "local_view": {"num_views": LOCAL_CROPS, "view_size": (LOCAL_SIDE, LOCAL_SIDE)},
            },
            batch_size=BATCH,
            epochs=100,
            accelerator="cpu",
            precision=precision,
        )
    return rate(times)


CONTESTS = {
    "dino": Contest(
        f"ViT-S/14, 2 crops of {GLOBAL_SIDE} px and {LOCAL_CROPS} of {LOCAL_SIDE}, two heads of {PROTOTYPES} "
        f"prototypes, batch {BATCH}, no drop path",
        "images/s",
        {
            "burnish": with_burnish,
            "LightlyTrain's dinov2: fp32, its own choice of workers": partial(with_lightly_train, "32-true"),
            IN_BF16: partial(with_lightly_train, "bf16-mixed"),
        },
        only_with_bf16=(IN_BF16,),
    )
}
