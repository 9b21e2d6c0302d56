"""The peak memory of releasing and verifying a ViT-g layout with random weights: 1.14 billion parameters, 4.5 GB.

    python benchmarks/release_memory.py [--no-head] [--depth 40] [--image-size 224] [--folder DIR]

The figure is the summed resident memory of a command and its verifying process, mapped files included, sampled 50
times a second. It needs timm, and 10 GB of disk, which it frees again.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

ARCH = "vit_giant_patch14_reg4_dinov2"


def write_checkpoint(path: Path, depth: int, side: int, with_head: bool) -> None:
    import timm
    import torch

    from burnish.models.refine.refine_head import RefineHead

    with torch.device("meta"):
        shapes = timm.create_model(ARCH, num_classes=0, img_size=side, depth=depth).state_dict()
        shapes |= RefineHead(1536, 16, 8, 256).state_dict(prefix="head.") if with_head else {}
    torch.manual_seed(0)
    state = {}
    for name, tensor in shapes.items():
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        state[name] = torch.empty(tensor.shape).uniform_(is_gain - 0.03, is_gain + 0.03)
    torch.save(state, path)
    print(f"{sum(map(torch.numel, state.values())):,} parameters, {path.stat().st_size / 1e9:.2f} GB", flush=True)


def peak_bytes(*arguments: str) -> int:
    process, peak = psutil.Popen([sys.executable, "-m", "burnish", *arguments], stderr=subprocess.STDOUT), 0
    while process.poll() is None:
        with suppress(psutil.Error):  # one of them has just ended
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"burnish {arguments[0]} ended with {process.returncode}")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-head", action="store_true", help="release a stock class, without the refine head")
    parser.add_argument("--depth", type=int, default=40)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--folder", help="where the large files go for a while")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source, release = Path(folder) / "flat.pt", str(Path(folder) / "release")
        with get_context("spawn").Pool(1) as pool:  # so that this process keeps none of that memory
            pool.apply(write_checkpoint, (source, args.depth, args.image_size, not args.no_head))
        for command in (("release", str(source), "--out", release), ("verify", release, "--against", str(source))):
            peak = peak_bytes(*command)
            ratio = peak / source.stat().st_size
            print(f"Peak of {command[0]}: {peak / 1e9:.2f} GB, {ratio:.2f} times the checkpoint", flush=True)


if __name__ == "__main__":
    main()
