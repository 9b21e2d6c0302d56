"""The commands that show runs: `report` and `serve`."""

import argparse
import sys
from pathlib import Path

from burnish.api.report import COMPARISON, REPORT, write_report
from burnish.cli.arguments import add_machine
from burnish.cli.output import show, show_json
from burnish.errors import import_extra

_SERVE_EPILOG = """\
With --allow-host, or a --host beyond this machine, each request needs a token.
It is the value of BURNISH_TOKEN, or else a new one, and the printed address holds it."""


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="one run, or several to compare")
    parser.add_argument("--out", metavar="FILE", help=f"default: RUN/{REPORT}, or {COMPARISON} for several runs")


def run_report(args: argparse.Namespace) -> int:
    path = write_report(args.runs, args.out)
    if args.json:
        show_json({"path": str(path)})
    else:
        show(str(path))
    return 0


def serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _SERVE_EPILOG
    parser.add_argument("root", metavar="RUN_OR_FOLDER", help="a run, a release, or a folder that holds runs")
    parser.add_argument("--data", metavar="DATA", help="the images to search (default: the run's own)")
    parser.add_argument("--port", type=int, default=8400, help="0 takes any free one (default: 8400)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="another name to answer to")
    add_machine(parser)


def run_serve(args: argparse.Namespace) -> int:
    for package in ("fastapi", "uvicorn"):
        import_extra(package, "web", "`burnish serve`")
    from burnish.web.playground import Options
    from burnish.web.server import serve

    def announce(address: str) -> None:
        if args.json:
            show_json({"url": address})
        else:
            show(f"Open {address}")
        sys.stdout.flush()

    options = Options(args.data, args.device, args.precision)
    serve(Path(args.root).expanduser(), args.host, args.port, args.allow_host, options, announce)
    return 0
