"""The memory that `burnish segment` takes for one large image, and whether its windows leave seams.

    python benchmarks/large_image.py RUN IMAGES [--side 6000]

The image is a mosaic of those in the folder IMAGES. A seam would show as more changes of class between two
neighbouring columns or rows where a window ends than at the other borders between patches.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from burnish.recipes.segment.sliding_windows import corners, scaled_size


def mosaic(folder, side):
    tiles = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
    whole, (width, height) = Image.new("RGB", (side, side)), tiles[0].size
    for corner, tile in zip(itertools.product(range(0, side, width), range(0, side, height)), itertools.cycle(tiles)):
        whole.paste(tile, corner)
    return whole


def changes_at_borders(mask, release):
    """The share of pixels that differ from their neighbour: where windows end, and at the other borders of patches."""
    window = json.loads((release / "config.json").read_text())["window_patches"]
    processor = json.loads((release / "preprocessor_config.json").read_text())
    patch = processor["patch_size"]
    grid = [side // patch for side in scaled_size(mask.shape, processor["scale"], patch)]
    at_ends, elsewhere = [], []
    for axis, starts in enumerate(zip(*corners(grid, window))):
        changes = (np.diff(mask, axis=axis) != 0).mean(axis=1 - axis)
        ends = {*starts, *(start + window[axis] for start in starts)}
        for border in range(1, grid[axis]):
            (at_ends if border in ends else elsewhere).append(
                changes[round(border * mask.shape[axis] / grid[axis]) - 1]
            )
    return np.median(at_ends), np.median(elsewhere)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--side", type=int, default=6000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        image, out = Path(folder, "large.jpg"), Path(folder, "masks")
        mosaic(args.images, args.side).save(image, quality=95)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "burnish", "segment", args.run, image, "--out", out], check=True)
        seconds, peak = time.perf_counter() - started, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        at_ends, elsewhere = changes_at_borders(
            np.asarray(Image.open(out / "large.png").convert("L")), args.run / "release"
        )
    print(f"{args.side:,} x {args.side:,} px: {seconds:.0f} s, {peak / 1e9:.2f} GB")
    print(f"Changes of class: {at_ends:.2%} where a window ends, {elsewhere:.2%} between other patches")


if __name__ == "__main__":
    main()
