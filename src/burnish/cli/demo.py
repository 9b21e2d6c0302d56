import argparse
import json
from pathlib import Path

from burnish.cli.output import show, show_items, show_outcome
from burnish.console import say
from burnish.files import cache_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="your own captioned images, in place of drawn scenes")
    parser.add_argument("--out", default="runs/demo", metavar="RUN", help="default: runs/demo")
    parser.add_argument("--preset", default="small", help="default: small")


def run(args: argparse.Namespace) -> int:
    from burnish.api.train import train
    from burnish.data.scenes import write_boards

    data, settings = args.data, args.overrides
    if data is None:
        say("Drawing captioned scenes")
        data = write_boards(cache_root() / "demo", train=450, val=150)
        settings = {"train.epochs": 120, **settings}  # an epoch of so few rows is only two steps
    result = train(data, args.out, preset=args.preset, settings=settings)
    show_outcome(result, args.json)
    if not args.json and result.summary["metric"] == "mean_recall":
        _search(result.path, result.summary["next_commands"][0])
    return 0


def _search(run: Path, command: list[str]) -> None:
    from burnish.inference import load

    _, _, data, query = command
    show(f"\nSearching for {json.dumps(query, ensure_ascii=False)}:")
    show_items(load(run).search(data, query, top=5), False, "{score:6.3f}  {path}")
