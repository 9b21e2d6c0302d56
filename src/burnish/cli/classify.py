"""`classify`."""

import argparse

from burnish.cli.arguments import add_images, add_model, comma_separated, load_able
from burnish.cli.output import show_items


def classify_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument(
        "--labels", required=True, type=comma_separated, metavar="a,b,c", help='any texts; "quote one, to keep a comma"'
    )
    parser.add_argument("--template", default="{}", help='the text around each label, such as "a photo of {}"')


def run_classify(args: argparse.Namespace) -> int:
    results = load_able(args, "classify").classify(args.data, args.labels, template=args.template)
    show_items(results, args.json, "{path}\t{text}\t{score:.3f}")
    return 0
