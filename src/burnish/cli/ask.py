import argparse

from burnish.cli.models import add_model, comma_separated, load_able
from burnish.cli.output import show_items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("image", metavar="IMAGE")
    parser.add_argument("question", metavar="QUESTION")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--choices", type=comma_separated, metavar="a,b,c", help="default: the training answers")
    how.add_argument("--free", action="store_true", help="let the decoder write the answer")


def run(args: argparse.Namespace) -> int:
    show_items(
        [load_able(args, "ask").ask(args.image, args.question, args.choices, free=args.free)], args.json, "{text}"
    )
    return 0
