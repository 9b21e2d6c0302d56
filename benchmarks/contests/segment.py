"""CamVid in a given time: burnish's defaults against a U-Net with a pretrained ResNet-18.

burnish's time is the whole command, from a cold cache. The U-Net gets that long for its training alone, and then
three times as long, each with a schedule that ends with its time. All are scored by `miou` over the validation split.
"""

import math
import os
import time
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.transforms import v2

import burnish
from burnish.metrics.segmentation import mean_iou, overlaps
from burnish.readers.legend import IGNORED

from .contest import Contest, Result

CLASSES, BATCH, CROP, RATE, WARMUP = 11, 8, 192, 2e-3, 0.1
NORMALISE = v2.Compose(
    [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def with_burnish(options):
    os.environ["BURNISH_CACHE"] = str(options.scratch / "cache")
    started, settings = time.perf_counter(), {"train.device": "cpu", "eval.max_images": 1000}
    run = burnish.train(
        options.data / "camvid", options.scratch / "run", max_minutes=options.minutes, settings=settings
    )
    return Result(time.perf_counter() - started, note=f"miou {run.summary['after']['miou']:.1f}")


def decoded(folder):
    """Off the clock. The class after the last is void."""
    pairs = []
    for path in sorted((folder / "images").iterdir()):
        mask = torch.from_numpy(np.array(Image.open(folder / "masks" / f"{path.stem}.png")))
        image = v2.functional.to_image(Image.open(path).convert("RGB"))
        pairs.append((image, tv_tensors.Mask(mask.masked_fill(mask >= CLASSES, IGNORED))))
    return pairs


def with_unet(times, options):
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    train, val = (decoded(options.data / "camvid" / split) for split in ("train", "val"))
    pixels = sum(mask.flatten().bincount(minlength=IGNORED + 1)[:CLASSES] for _, mask in train).float()
    class_weights, dice = (pixels.median() / pixels).sqrt(), smp.losses.DiceLoss("multiclass", ignore_index=IGNORED)
    augmented = v2.Compose([v2.RandomCrop(CROP), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2), NORMALISE])
    model = smp.Unet("tu-resnet18", classes=CLASSES).to(memory_format=torch.channels_last)
    rates = {model.encoder: RATE / 4, model.decoder: RATE, model.segmentation_head: RATE}
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in rates], weight_decay=0.01, fused=True)

    def logits_of(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            return model(images.contiguous(memory_format=torch.channels_last)).float()

    seconds, started, steps = times * options.ours.seconds, time.perf_counter(), 0
    while (spent := (time.perf_counter() - started) / seconds) < 1:
        for group, rate in zip(optimizer.param_groups, rates.values()):
            group["lr"] = rate * min(spent / WARMUP, (1 + math.cos(math.pi * spent)) / 2)
        images, masks = map(torch.stack, zip(*(augmented(*train[at]) for at in torch.randperm(len(train))[:BATCH])))
        logits, masks = logits_of(images), masks.long()
        (functional.cross_entropy(logits, masks, class_weights, ignore_index=IGNORED) + dice(logits, masks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1

    model.eval().requires_grad_(False)
    totals = 0
    for image, mask in val:
        height, width = mask.shape
        padded = functional.pad(NORMALISE(image)[None], (0, -width % 32, 0, -height % 32), "reflect")
        totals += overlaps(mask.numpy(), logits_of(padded)[0, :, :height, :width].argmax(dim=0).numpy(), CLASSES)
    return Result(seconds, note=f"miou {mean_iou(totals):.1f}, after {steps:,} steps", our_seconds=math.inf)


PEER = (
    f"U-Net: batch {BATCH} of {CROP} px crops, flipped and jittered; weighted cross-entropy and Dice; fused AdamW at "
    f"{RATE}, a quarter of it for the encoder, cosine; channels last, burnish's precision"
)

CONTESTS = {
    "segment": Contest(
        "CamVid, in a given time",
        "s",
        {
            "burnish: the whole command": with_burnish,
            f"{PEER}; the same time": partial(with_unet, 1),
            "the same, for three times as long": partial(with_unet, 3),
        },
        rounds=1,
    )
}
