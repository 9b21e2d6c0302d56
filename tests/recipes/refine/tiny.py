"""Drawn tiles in three classes from three sites, for the preset `tiny`."""

import csv

import numpy as np
from PIL import Image

from tests.recipes.dino.tiny import COLOURS, draw

NOISY = {}

CASTS = {"north": (1.0, 1.0, 1.0), "south": (1.0, 0.7, 0.6), "east": (0.6, 0.75, 1.0)}


def write_data(folder, *, things=36, rescanned=False, seed=0):
    """Each thing is scanned at one site, or with `rescanned` at all three."""
    folder.mkdir(exist_ok=True)
    random, rows = np.random.default_rng(seed), [("image", "label", "Site", "Tile ID")]
    for thing in range(things):
        label = list(COLOURS)[thing % 3]
        pixels = np.asarray(draw(COLOURS[label], random))
        for site in CASTS if rescanned else [list(CASTS)[thing // 3 % 3]]:
            Image.fromarray((pixels * CASTS[site]).astype(np.uint8)).save(folder / f"{thing}-{site}.png")
            rows.append((f"{thing}-{site}.png", label, site, f"{seed}-{thing}"))
    with open(folder / "tiles.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "tiles.csv"
