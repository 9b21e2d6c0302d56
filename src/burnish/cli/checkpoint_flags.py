"""The flags that say what a checkpoint's shapes cannot."""

import argparse
from typing import Any

from burnish.cli.models import positive


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("about the checkpoint", "Also any vit setting, such as --vit.num_heads 16.")
    group.add_argument("--arch", metavar="TIMM_NAME", help="gives the attention heads and the usual preprocessing")
    group.add_argument("--image-size", type=positive, metavar="N", help="the side of the images, in pixels")
    for flag in ("mean", "std"):
        group.add_argument(f"--{flag}", nargs="+", type=_numbers, metavar="X", help="for red, green and blue, 0 to 1")
    group.add_argument("--resize", choices=("crop", "squash"), help="how an image becomes square (default: crop)")


def about_checkpoint(args: argparse.Namespace) -> dict[str, Any]:
    mean, std = (None if words is None else [x for word in words for x in word] for words in (args.mean, args.std))
    images = {"image_size": args.image_size, "mean": mean, "std": std, "resize": args.resize}
    return {"arch": args.arch, **images, "settings": args.overrides}


def _numbers(text: str) -> list[float]:
    """With spaces or commas between them, and in brackets or not, as they are copied from code."""
    try:
        return [float(word) for word in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a number; give three, such as 0.485,0.456,0.406") from None
