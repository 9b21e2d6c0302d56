"""What the commands that use a model share."""

import argparse
import csv
from typing import Any

from burnish.errors import InputError

_HOW_TO_GET = {
    "embed": "Train on images to get a model that can.",
    "search": "Train on images to get a model that can.",
    "classify": "Train on images with captions to get a model that can.",
    "caption": "Train on images with captions, with --decoder.enabled true, to get a model that can.",
    "narrate": "Train on images with captions, with --decoder.enabled true, to get a model that can.",
    "ask": "Train on images with questions and answers to get a model that can.",
    "generate": "Train on pairs of texts to get a model that can.",
}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run, a release or a Hub name")
    add_machine(parser)


def add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best one present)")
    parser.add_argument("--precision", default="auto", help="fp32, bf16 or fp16 (default: the device's fastest)")


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="an image, a folder of images, or a table that names them")


def load_able(args: argparse.Namespace, ability: str) -> Any:
    from burnish.inference import load

    model = load(args.model, device=args.device, precision=args.precision)
    if not hasattr(type(model), ability):  # one that could learn it says how when it is asked
        raise InputError(f"{args.model} is a {model.recipe} model, which cannot {ability}. {_HOW_TO_GET[ability]}")
    return model


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def comma_separated(text: str) -> list[str]:
    return [
        item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row if item.strip()
    ]
