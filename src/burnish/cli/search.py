import argparse

from burnish.cli.models import add_images, add_model, load_able, positive
from burnish.cli.output import show_items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("query", metavar="QUERY", help="a text, or an image file")
    parser.add_argument("--top", type=positive, default=10, metavar="K", help="how many to print (default: 10)")


def run(args: argparse.Namespace) -> int:
    found = load_able(args, "search").search(args.data, args.query, top=args.top)
    place = "{start:.1f} s to {end:.1f} s" if "start" in found[0] else "{path}"
    show_items(found, args.json, "{score:6.3f}  " + place)
    return 0
