import argparse

from burnish.cli.output import show_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If the data has moved, say where to: --data.path NEW --data.val NEW."
    parser.add_argument("run", metavar="RUN", help="the run's folder")


def run(args: argparse.Namespace) -> int:
    from burnish.api.train import resume

    show_outcome(resume(args.run, settings=args.overrides), args.json)
    return 0
