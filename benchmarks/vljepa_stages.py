"""The time of each stage of a vljepa run from a cold cache, and the frozen pass against the machine and a peer.

    python benchmarks/vljepa_stages.py TRAIN VAL [--preset small] [--images 300] [--max-steps N]

The peer is the same encoder as transformers' documentation uses it: its processor, then the model, 32 images at a time.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from statistics import median

import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import burnish
from burnish.config.resolve import resolve
from burnish.hardware import choose_machine, matrix_rate, peak_memory
from burnish.readers import read_records
from burnish.recipes.vljepa.encoding import Encoding

IMAGES_TIMED, TURNS = 128, 3


def flops_per_image(encoding):
    pixels = torch.zeros(1, 3, *encoding.preprocessing.size, device=encoding.machine.device)
    # The counter does not see inside fused attention.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        encoding.model.visual_tokens(pixels)
    return counter.get_total_flops()


@torch.no_grad()
def stock_pass(encoding, paths):
    for start in range(0, len(paths), 32):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + 32]]
        inputs = encoding.processor.image_processor(images, return_tensors="pt").to(encoding.machine.device)
        encoding.model.x_encoder(**inputs).last_hidden_state[:, 0].cpu()


def images_per_second(work, paths):
    started = time.perf_counter()
    work(paths)
    return len(paths) / (time.perf_counter() - started)


def frozen_pass(args):
    settings = resolve("vljepa", args.preset)
    encoding = Encoding.from_settings(
        settings.of_model, choose_machine(settings.train.device, settings.train.precision), ["some words"]
    )
    paths = list(dict.fromkeys(record.image for record in read_records(args.val)))[:IMAGES_TIMED]
    encoding.images(paths[:4])
    turns = [
        (images_per_second(encoding.images, paths), images_per_second(partial(stock_pass, encoding), paths[:32]))
        for _ in range(TURNS)
    ]
    ours, stock = map(median, zip(*turns))
    rate, reached = matrix_rate(encoding.machine, fresh=True), ours * flops_per_image(encoding)
    print(f"{encoding.machine.describe()}: matrix rate {rate / 1e9:.0f} GFLOP/s")
    print(f"Frozen pass: {ours:.1f} images/s, {reached / rate:.0%} of the matrix rate, {ours / stock:.2f} x the peer")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--images", type=int, default=300, help="training images; a third as many are for validation")
    parser.add_argument("--max-steps", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BURNISH_CACHE"] = f"{scratch}/cache"
        sizes = {"train.max_images": args.images, "eval.max_images": args.images // 3}
        run = burnish.train(
            args.train, f"{scratch}/run", val=args.val, preset=args.preset, max_steps=args.max_steps, settings=sizes
        )
        phases, total = run.summary["phase_seconds"], run.summary["seconds"]
        for name, seconds in {"load and plan": total - sum(phases.values()), **phases, "all": total}.items():
            print(f"{name:16}{seconds:8.1f} s")
        print(f"Peak memory: {peak_memory() / 1e9:.2f} GB")
        frozen_pass(args)


if __name__ == "__main__":
    main()
