import argparse

from burnish.cli.models import add_images, add_model, load_able
from burnish.cli.output import show_items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)


def run(args: argparse.Namespace) -> int:
    show_items(load_able(args, "caption").caption(args.data), args.json, "{path}\t{text}")
    return 0
