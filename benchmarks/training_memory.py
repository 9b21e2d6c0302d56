"""Peak memory of a whole `burnish train` on 6,000 and on 60,000 captioned images.

    python benchmarks/training_memory.py [--images 6000 60000]

The encoders are small and random, but the cached features are as large as those of the preset `small`: 13 KB an image.
"""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import numpy as np
from check_rows import measure
from PIL import Image

VALIDATION_IMAGES = 500
FLAGS = "--preset tiny --x_encoder.width 384 --x_encoder.grid 4 --y_encoder.lr_multiplier 0 --train.batch_size 256"


def write_images(folder, count):
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
        rows.append((f"{number}.bmp", " ".join(f"w{value}" for value in pixels[0, :8, 0])))
    return rows


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    return str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[6000, 60_000])
    counts = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        folder, peaks = Path(scratch), []
        os.environ["BURNISH_CACHE"] = str(folder / "cache")
        rows = write_images(folder, VALIDATION_IMAGES + max(counts))
        val = write_table(folder / "held_out.csv", rows[-VALIDATION_IMAGES:])
        for count in counts:
            data, out = write_table(folder / f"{count}.csv", rows[:count]), str(folder / f"run-{count}")
            command = ["train", data, "--val", val, "--out", out, "--train.epochs", "1", *FLAGS.split()]
            peaks.append(measure("-m", "burnish", *command)[2])
        for count, megabytes in zip(counts, peaks):
            print(f"{count:>9,} images: {megabytes:5.0f} MB, {megabytes / peaks[0]:.2f} x the first")


if __name__ == "__main__":
    main()
