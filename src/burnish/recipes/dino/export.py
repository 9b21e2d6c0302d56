"""Releasing a checkpoint without the run's data."""

from burnish.data.preprocessing import Preprocessing
from burnish.release.vit.source import Origin
from burnish.runs import Run


def origin(run: Run) -> Origin:
    crops = run.config["crops"]
    side = crops["global_size"]
    return Origin(Preprocessing(side, side, mean=tuple(crops["mean"]), std=tuple(crops["std"])))
