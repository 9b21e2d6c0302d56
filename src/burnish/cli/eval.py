import argparse

from burnish.cli.models import add_model
from burnish.cli.output import show_json, show_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help="the data to measure on; of its own splits, test, or else val")
    parser.add_argument(
        "--train",
        metavar="DATA",
        help="labelled images for nearest neighbours and the linear probe (default: DATA's own training split)",
    )


def run(args: argparse.Namespace) -> int:
    from burnish.api.evaluate import evaluate

    settings = {"train.device": args.device, "train.precision": args.precision, **args.overrides}
    metrics = evaluate(args.model, args.data, train=args.train, settings=settings)
    if args.json:
        show_json(metrics)
    else:
        show_table([[name, f"{value:.1f}"] for name, value in metrics.items()])
    return 0
