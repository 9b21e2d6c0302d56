"""The peak memory of segmenting one very large image, and whether its windows leave seams.

    python benchmarks/large_image.py RUN PHOTOS [--side 6000] [--transformers]

RUN is a `segment` run. The image is a mosaic of the PHOTOS folder. A seam would make classes change more often across
the line where a window ends than across the other lines between patches. It exits 1 at 3 GB, or at 1.5 times as often.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, product
from pathlib import Path

import numpy as np
from PIL import Image

MOST_BYTES, MOST_SEAM_RATIO = 3e9, 1.5

WITH_TRANSFORMERS = """
import sys, torch
from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation

processor = AutoImageProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForSemanticSegmentation.from_pretrained(sys.argv[1], trust_remote_code=True)
with torch.no_grad():
    outputs = model(**processor(images=sys.argv[2], return_tensors="pt"))
processor.post_process_semantic_segmentation(outputs, target_sizes=[(int(sys.argv[3]),) * 2])
"""


def write_mosaic(photos: Path, side: int, path: Path) -> None:
    """It starts off the corner, so that no photo's edge need lie where a window's does."""
    files, mosaic = sorted(photos.iterdir()), Image.new("RGB", (side, side))
    width, height = Image.open(files[0]).size
    for corner, file in zip(product(range(-37, side, width), range(-37, side, height)), cycle(files)):
        mosaic.paste(Image.open(file).convert("RGB").resize((width, height)), corner)
    mosaic.save(path, quality=95)


def peak_bytes(name: str, *arguments: object) -> int:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{name}: {peak / 1e9:.2f} GB at the peak, {time.perf_counter() - started:.0f} s", flush=True)
    return peak


def seam_ratio(mask: np.ndarray, release: Path) -> float:
    from burnish.recipes.segment.inference import windowing_of
    from burnish.recipes.segment.sliding_windows import corners

    configs = (json.loads((release / name).read_text()) for name in ("config.json", "preprocessor_config.json"))
    windowing = windowing_of(*configs)
    grid, at_ends, elsewhere = windowing.grid(mask.shape[1::-1]), [], []
    for axis, starts in enumerate(zip(*corners(grid, windowing.window))):
        ends, lines = {*starts, *(start + windowing.window[axis] for start in starts)}, mask.swapaxes(0, axis)
        for border in range(1, grid[axis]):
            line = round(border * len(lines) / grid[axis])
            (at_ends if border in ends else elsewhere).append(np.mean(lines[line - 1] != lines[line]))
    if not at_ends:
        sys.exit("The image fits in one window. Give a larger --side.")
    seams, usual = np.mean(at_ends), np.mean(elsewhere)
    print(f"Classes change at {seams:.2%} of the pixels where a window ends, and at {usual:.2%} elsewhere")
    return float(seams / usual)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--side", type=int, default=6000)
    parser.add_argument("--transformers", action="store_true", help="also measure the release without burnish")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        image, out, release = Path(folder, "large.jpg"), Path(folder, "masks"), args.run / "release"
        write_mosaic(args.photos, args.side, image)
        peaks = [peak_bytes("burnish segment", "-m", "burnish", "segment", args.run, image, "--out", out, "--overlay")]
        if args.transformers:
            peaks.append(peak_bytes("transformers", "-c", WITH_TRANSFORMERS, release, image, args.side))
        ratio = seam_ratio(np.array(Image.open(out / "large.png")), release)
    return int(max(peaks) >= MOST_BYTES or ratio >= MOST_SEAM_RATIO)


if __name__ == "__main__":
    sys.exit(main())
