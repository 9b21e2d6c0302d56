"""A DINOv3 step's speed and memory on GPUs, with each option in turn. It needs no download.

python benchmarks/gpu_steps.py [--arch vit_large] [--batch 64] [--steps 20] [--only NAME ...]
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch
from bare_steps import draw_images, on_ranks

COMPILED = {"parallel.compile": True}
VARIANTS = {
    "bf16": {},
    "fp32": {"train.precision": "fp32"},
    "fp16": {"train.precision": "fp16"},
    "selective": {"parallel.activation_checkpointing": "selective"},
    "full": {"parallel.activation_checkpointing": "full"},
    "compile": COMPILED,
    "compile+fp8": COMPILED | {"parallel.fp8": True},
    "ddp": {"parallel.strategy": "ddp"},
    "fsdp": {"parallel.strategy": "fsdp"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="vit_large")
    parser.add_argument("--batch", type=int, default=64, help="images for each GPU")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself")
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if args.device == "cuda" else 2
    if not gpus:
        sys.exit("torch finds no CUDA device.")
    has_fp8 = (
        importlib.util.find_spec("torchao") and args.device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    )
    rows, first = [], None
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_images(Path(scratch), 2 * args.batch * gpus)
        for name in args.only:
            size = gpus if "parallel.strategy" in VARIANTS[name] else 1
            if (name in ("ddp", "fsdp") and gpus == 1) or ("fp8" in name and not has_fp8):
                rows.append(f"{name:12} needs {'torchao and a GPU with FP8' if 'fp8' in name else 'two GPUs'}")
                continue
            settings = {"vit.arch": args.arch, "train.device": args.device, "train.batch_size": args.batch * size}
            found = on_ranks(size, data, args.steps, settings | {"train.precision": "bf16"} | VARIANTS[name])
            if found is None:
                rows.append(f"{name:12} FAILED")
                continue
            rate, peak = found[0]["images_per_second"], max(rank["peak"] for rank in found)
            first = first or rate
            rows.append(
                f"{name:12} {size} x  {rate:8.1f} images/s  {rate / first:5.2f} x the first  {peak / 1e9:5.1f} GB"
            )
    print("\n".join(rows))
    sys.exit(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    main()
