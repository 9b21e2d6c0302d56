import argparse

from burnish.cli.output import show_outcome
from burnish.cli.train import add_rank_arguments
from burnish.console import is_first_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If the data has moved, say where to: --data.path NEW --data.val NEW."
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    add_rank_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from burnish.api.train import resume

    result = resume(args.run, devices=args.devices, max_restarts=args.max_restarts, settings=args.overrides)
    if is_first_rank():
        show_outcome(result, args.json)
    return 0
