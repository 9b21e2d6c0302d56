import argparse
import sys
from pathlib import Path

from burnish.cli.models import add_machine
from burnish.cli.output import show, show_json
from burnish.errors import import_extra

_EPILOG = """\
With --allow-host, or a --host beyond this machine, each request needs a token.
It is the value of BURNISH_TOKEN, or else a new one, and the printed address holds it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("root", metavar="RUN_OR_FOLDER", help="a run, or a folder that holds runs")
    parser.add_argument("--data", metavar="DATA", help="the images to search (default: the run's own)")
    parser.add_argument("--port", type=int, default=8400, help="0 takes any free one (default: 8400)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="another name to answer to")
    add_machine(parser)


def run(args: argparse.Namespace) -> int:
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
