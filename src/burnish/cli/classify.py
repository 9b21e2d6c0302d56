import argparse
import csv

from burnish.cli.models import add_images, add_model, load_able
from burnish.cli.output import show_items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("--labels", required=True, metavar="a,b,c", help='any texts; "quote one, to keep a comma"')
    parser.add_argument("--template", default="{}", help='the text around each label, such as "a photo of {}"')


def run(args: argparse.Namespace) -> int:
    rows = csv.reader(args.labels.splitlines(), skipinitialspace=True)
    labels = [label.strip() for row in rows for label in row if label.strip()]
    results = load_able(args, "classify").classify(args.data, labels, template=args.template)
    show_items(results, args.json, "{path}\t{text}\t{score:.3f}")
    return 0
