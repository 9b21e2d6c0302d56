import argparse

from burnish.api.report import COMPARISON, REPORT, write_report
from burnish.cli.output import show, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="one run, or several to compare")
    parser.add_argument("--out", metavar="FILE", help=f"default: RUN/{REPORT}, or {COMPARISON} for several runs")


def run(args: argparse.Namespace) -> int:
    path = write_report(args.runs, args.out)
    if args.json:
        show_json({"path": str(path)})
    else:
        show(str(path))
    return 0
