import argparse
import sys
import textwrap
from contextlib import redirect_stdout

from burnish.cli.output import show_json, show_outcome
from burnish.cli.presets import preset_lines, setting_lines
from burnish.config.recipes import RECIPES
from burnish.config.resolve import described
from burnish.config.shared import Settings
from burnish.console import is_first_rank

_EPILOG = """\
Any setting can be given as a flag, such as --train.epochs 5 or --train.lr 1e-4.
`burnish presets RECIPE` lists all of a recipe's settings, with their values.
The same command again resumes a run that was stopped."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    _list_presets_and_settings(parser)
    parser.add_argument("data", metavar="DATA", help="the training data: a file or a folder")
    parser.add_argument("--out", required=True, metavar="RUN", help="the folder for this run")
    parser.add_argument("--val", metavar="DATA", help="validation data (default: DATA's own, or a held-out part)")
    parser.add_argument("--test", metavar="DATA", help="data that gives the final figures and picks nothing")
    parser.add_argument("--recipe", choices=RECIPES, help="default: chosen from the data")
    parser.add_argument("--preset", help="a named set of settings")
    parser.add_argument("--model", metavar="NAME_OR_PATH", help="the model to start from")
    parser.add_argument("--config", metavar="FILE", help="settings, as YAML")
    parser.add_argument("--max-steps", type=int, metavar="N", help="the length of the main stage's schedule")
    parser.add_argument("--max-minutes", type=float, metavar="M", help="a time budget for the whole command")
    parser.add_argument("--seed", type=int, help="decides the hold-out, the order, augmentation and fresh weights")
    add_rank_arguments(parser)
    parser.add_argument("--strict", action="store_true", help="refuse any bad row")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and train nothing")


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, metavar="N", help="train on N GPUs, or N CPU processes, of this machine")
    parser.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="carry on by itself up to N times after a kill"
    )


def run(args: argparse.Namespace) -> int:
    from burnish.api.train import train

    named = {name: value for name, value in vars(args).items() if name not in ("command", "json", "overrides")}
    with redirect_stdout(sys.stderr if args.json else sys.stdout):  # a dry run prints its plan
        result = train(**named, settings=args.overrides)
    if is_first_rank() and not args.dry_run:
        show_outcome(result, args.json)
    elif is_first_rank() and args.json:
        show_json(result.summary)
    return 0


def _list_presets_and_settings(parser: argparse.ArgumentParser) -> None:
    recipes = (line for recipe in RECIPES for line in preset_lines(recipe))
    shared = setting_lines(described(Settings(recipe="", preset="")), values=False)
    parser.add_argument_group("recipes and their presets", "\n".join(recipes))
    parser.add_argument_group("settings that every recipe has", textwrap.dedent("\n".join(shared)))
