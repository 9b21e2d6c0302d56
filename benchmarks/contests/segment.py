"""The `miou` on CamVid's validation split, in burnish's time and in three times as much.

burnish has its defaults, and its time is the whole command from a cold cache: check, evaluations, release and all.
The U-Net's time is its training steps alone, on images that are already decoded. Each of its two runs has a schedule
that ends with its time. burnish picks its release on validation, so the U-Net too gets the best of several looks.
"""

import math
import os
import time
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import burnish
from burnish import process
from burnish.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from burnish.metrics.segmentation import mean_iou, overlaps

from .contest import Contest, Result

CLASSES = 11  # the next value is void
ENCODER = "tu-resnet18.a1_in1k"
BATCH, CROP, ZOOM = 4, 256, (0.75, 1.5)
RATE, WEIGHT_DECAY, WARMUP_SHARE = 1e-3, 0.01, 0.05
LOOKS = (0.7, 0.8, 0.9, 1.0)


def with_burnish(options):
    os.environ["BURNISH_CACHE"] = str(options.scratch / "cache")
    started = time.perf_counter()
    summary = burnish.train(options.data / "camvid", options.scratch / "run", settings={"train.device": "cpu"}).summary
    before, after = (summary[when]["miou"] for when in ("before", "after"))
    return Result(time.perf_counter() - started, note=f"miou {after:.1f}, from {before:.1f} at step 0", outcome=after)


def decoded(folder):
    """Images as uint8 (count, 3, height, width), and their masks."""
    paths = sorted((folder / "images").iterdir())
    images = np.stack([np.array(Image.open(path).convert("RGB")) for path in paths])
    masks = np.stack([np.array(Image.open(folder / "masks" / f"{path.stem}.png")) for path in paths])
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks)


def normalised(images):
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def crop(image, mask, random):
    side = round(CROP / math.exp(random.uniform(*np.log(ZOOM))))
    top, left = (int(random.integers(length - side + 1)) for length in mask.shape)
    image, mask = (each[..., top : top + side, left : left + side] for each in (image, mask))
    image = functional.interpolate(image[None].float(), CROP, mode="bilinear")[0] * random.uniform(0.8, 1.2)
    mask = functional.interpolate(mask[None, None], CROP, mode="nearest-exact")[0, 0]
    return (image.flip(-1), mask.flip(-1)) if random.random() < 0.5 else (image, mask)


def loss_of(logits, masks, weights):
    """Weighted cross-entropy and soft Dice, from one softmax."""
    counted = masks.flatten() < CLASSES
    log_shares = logits.permute(0, 2, 3, 1).flatten(0, 2).float().log_softmax(dim=1)
    labels = masks.flatten().long() * counted
    own, pixel_weights = log_shares.gather(1, labels[:, None])[:, 0], weights[labels] * counted
    shared, true = (torch.zeros(CLASSES).index_add(0, labels, part) for part in (own.exp() * counted, counted.float()))
    dice = (2 * shared + 1) / ((log_shares.exp() * counted[:, None]).sum(dim=0) + true + 1)
    return -(own * pixel_weights).sum() / pixel_weights.sum() + (1 - dice)[true > 0].mean()


def with_unet(times, options):
    import segmentation_models_pytorch as smp

    process.keep_freed_memory()  # as burnish does while it trains
    torch.manual_seed(0)
    random, allowed = np.random.default_rng(0), times * options.ours.seconds
    (images, masks), validation = (decoded(options.data / "camvid" / split) for split in ("train", "val"))
    model = smp.Unet(ENCODER, encoder_weights="imagenet", classes=CLASSES).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    shares = masks.flatten().bincount(minlength=CLASSES)[:CLASSES] / masks.numel()
    weights = 1 / torch.log(1.02 + shares)  # ENet's, which were made for CamVid
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=options.bf16)

    def step(progress):
        optimizer.param_groups[0]["lr"] = RATE * min(0.01 + progress / WARMUP_SHARE, 1, 1.5 * (1 - progress))
        crops = [crop(images[at], masks[at], random) for at in random.integers(len(images), size=BATCH)]
        pixels, wanted = map(torch.stack, zip(*crops))
        with autocast():
            logits = model(normalised(pixels))
        loss_of(logits, wanted, weights).backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def measured():
        totals = 0
        for image, mask in zip(*validation):
            height, width = mask.shape
            with autocast():
                logits = model(functional.pad(normalised(image[None]), (0, -width % 32, 0, -height % 32), "reflect"))
            totals += overlaps(mask.numpy(), logits[0, :, :height, :width].argmax(dim=0).numpy(), CLASSES)
        return mean_iou(totals)

    steps, seconds, scores = 0, 0.0, []
    for look in LOOKS:
        model.train()
        while seconds < look * allowed:
            started = time.perf_counter()
            step(seconds / allowed)
            steps, seconds = steps + 1, seconds + time.perf_counter() - started
        model.eval()
        scores.append(measured())
    lead = options.ours.outcome - max(scores)
    return Result(seconds, note=f"miou {max(scores):.1f} in {steps:,} steps; burnish's less this is {lead:+.1f}")


UNET = f"a U-Net on a pretrained ResNet-18: batch {BATCH}, {CROP} px crops, weighted cross-entropy and Dice"
CONTESTS = {
    "segment": Contest(
        "miou on CamVid in a given time",
        "s",
        {
            "burnish": with_burnish,
            f"{UNET}; the same time": partial(with_unet, 1),
            f"{UNET}; three times as much": partial(with_unet, 3),
        },
        rounds=1,
        is_a_race=False,
    )
}
