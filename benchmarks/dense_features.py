"""What adapting with `dino` does to dense features: a linear head's `miou` before, and after with and without Gram.

    python benchmarks/dense_features.py [--data ../shared/data/coffee_masks] [--steps 60] [--side 112] [--images 100]

`dino` sees the training images alone, and its last step is measured, whatever its own validation picks. The head is
step 0 of `segment`, which has a closed form. It is fitted on the same images each time, and scored on validation.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import burnish
from burnish.config.resolve import resolve
from burnish.hardware import choose_machine
from burnish.metrics.segmentation import mean_iou
from burnish.readers import check_data
from burnish.recipes.segment.recipe import SegmentRecipe

RESAMPLES, DINO_VALIDATION_IMAGES = 1000, 16


def linear_head(args, model):
    overrides = {"data.path": str(args.data), "tune.blocks": 0, "train.max_images": args.images}
    settings = resolve("segment", overrides=overrides | ({"model": str(model)} if model else {}))
    recipe = SegmentRecipe(settings, check_data(settings.data, settings.seed), choose_machine())
    recipe.plan(None)
    recipe.prepare()
    return recipe.evaluate("val")


def adapted(args, out, changes):
    data = check_data(resolve("segment", overrides={"data.path": str(args.data)}).data, 0)
    few = dict.fromkeys(("eval.val_images", "eval.bank_images", "eval.quick_images"), DINO_VALIDATION_IMAGES)
    settings = {"crops.global_size": args.side, "eval.start_size": args.side, "eval.every_steps": args.steps}
    images = [{"image": record.image} for record in data.train]
    val = [{"image": record.image} for record in data.val[:DINO_VALIDATION_IMAGES]]
    run = burnish.train(
        images, out, val=val, recipe="dino", preset="adapt", max_steps=args.steps, settings=settings | few | changes
    )
    return run.path / "checkpoints" / f"step-{run.summary['last_step']:06d}"


def show(name, evaluation, before):
    """The interval is of the change, over resampled validation images."""
    ious = ", ".join(f"{key[4:]} {value:.1f}" for key, value in evaluation.metrics.items() if key.startswith("iou/"))
    line = f"{name}: miou {evaluation.metrics['miou']:.2f} ({ious})"
    if evaluation is not before:
        draws = np.random.default_rng(0).integers(len(before.counts), size=(RESAMPLES, len(before.counts)))
        changes = [mean_iou(evaluation.counts[some].sum(0)) - mean_iou(before.counts[some].sum(0)) for some in draws]
        low, high = np.percentile(changes, [2.5, 97.5])
        line += f"; a change of {low:+.2f} to {high:+.2f}, at 95%"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("../shared/data/coffee_masks"))
    parser.add_argument("--steps", type=int, default=60, help="of each dino run")
    parser.add_argument("--side", type=int, default=112, help="of dino's global crops")
    parser.add_argument("--images", type=int, default=100, help="that the linear head is fitted on")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BURNISH_CACHE"] = str(Path(folder, "cache"))
        before = linear_head(args, None)
        show("before adapting", before, before)
        for name, changes in (("with Gram anchoring", {}), ("without it", {"gram.weight": 0})):
            show(name, linear_head(args, adapted(args, Path(folder, name), changes)), before)


if __name__ == "__main__":
    main()
