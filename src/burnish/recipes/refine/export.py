"""Releasing a checkpoint, which holds only the head, without the run's data."""

from burnish.data.preprocessing import Preprocessing
from burnish.errors import InputError
from burnish.release.vit.source import Origin
from burnish.runs import Run


def origin(run: Run) -> Origin:
    release, images = run.path / "release", run.config["images"]
    backbone = release if release.is_dir() else run.config.get("model")
    if not backbone:
        raise InputError(f"The backbone of {run.path} is stored only in its release. Run: burnish resume {run.path}")
    side = images["size"]
    return Origin(Preprocessing(side, side, mean=tuple(images["mean"]), std=tuple(images["std"])), backbone)
