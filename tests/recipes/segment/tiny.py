"""Discs and boxes of unequal sizes with their masks, for the preset `tiny`."""

import numpy as np
from PIL import Image, ImageDraw

NOISY = {"decoder.dropout": 0.1, "tune.share": 0.5}

NAMES = ["ground", "disc", "box"]
COLOURS = np.array([(90, 90, 90), (220, 40, 40), (40, 60, 220)])
SIZES = [(64, 64), (50, 37), (101, 60), (64, 90)]


def draw_classes(size, random):
    mask = Image.new("L", size)
    pen = ImageDraw.Draw(mask)
    for value, shape in enumerate((pen.ellipse, pen.rectangle), 1):
        left, top = (int(random.integers(side - 20)) for side in size)
        shape((left, top, left + int(random.integers(12, 28)), top + int(random.integers(12, 28))), fill=value)
    return np.array(mask)


def write_pair(folder, name, classes, random, mask=None):
    pixels = COLOURS[classes % len(COLOURS)] + random.normal(0, 12, (*classes.shape, 3))
    for kind, picture in (("images", Image.fromarray(pixels.clip(0, 255).astype(np.uint8))), ("masks", mask)):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        (picture or Image.fromarray(classes)).save(folder / kind / f"{name}.png")


def write_data(folder, *, train=10, val=5, names=NAMES):
    folder, random = folder / "shapes", np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            write_pair(folder / split, number, draw_classes(SIZES[number % len(SIZES)], random), random)
    (folder / "classes.txt").write_text("\n".join(names))
    return folder
