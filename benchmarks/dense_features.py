"""What `dino` does to dense features: a linear head's `miou` before and after, with and without Gram anchoring.

    python benchmarks/dense_features.py IMAGES DATA [--steps 200] [--images 400]

IMAGES holds the training images alone, and DATA is what `burnish train` takes for `segment`. The head is that recipe's
step 0. The adapted backbone is the last step's, whichever step validation would release.
"""

import argparse
import tempfile
from pathlib import Path

import burnish


def linear_head(model, args, out):
    settings = {"tune.blocks": 0, "train.max_images": args.images}
    before = burnish.train(args.data, out, model=model, max_steps=1, settings=settings).summary["before"]
    return ", ".join(f"{name} {value:.1f}" for name, value in before.items() if "iou" in name)


def adapted(args, out, settings):
    run = burnish.train(
        args.unlabelled, out, recipe="dino", config=args.config, max_steps=args.steps, settings=settings
    )
    return max((run.path / "checkpoints").glob("step-*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("unlabelled", metavar="IMAGES")
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--steps", type=int, help="of adapting; by default the recipe's own")
    parser.add_argument("--images", type=int, help="that each head is fitted on; by default all")
    parser.add_argument("--config", help="further settings for adapting")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print("not adapted:", linear_head(None, args, Path(folder, "head")), flush=True)
        for name, settings in {"adapted": {}, "adapted without Gram anchoring": {"gram.weight": 0}}.items():
            backbone = adapted(args, Path(folder, name), settings)
            print(f"{name}:", linear_head(backbone, args, Path(folder, f"head {name}")), flush=True)


if __name__ == "__main__":
    main()
