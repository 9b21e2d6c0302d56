import argparse
import json
from typing import Any

from burnish.cli.output import show, show_json, show_table
from burnish.config.recipes import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", choices=RECIPES, help="default: all")
    parser.add_argument("--settings", action="store_true", help="list every setting, with its value and meaning")
    parser.add_argument("--preset", help="whose values to list (default: the recipe's default preset)")


def run(args: argparse.Namespace) -> int:
    from burnish.config.resolve import described, presets, resolve

    found: dict[str, Any] = {}
    for recipe in [args.recipe] if args.recipe else RECIPES:
        found[recipe] = {"default": RECIPES[recipe].default_preset, "presets": presets(recipe)}
        if args.settings:
            found[recipe]["settings"] = described(resolve(recipe, args.preset))
    if args.json:
        show_json(found)
        return 0
    for recipe, entry in found.items():
        show(recipe)
        rows = [[f"  {name}{' (default)' * (name == entry['default'])}", why] for name, why in entry["presets"].items()]
        show_table(rows, figures=False)
        if args.settings:
            show("")
            for name, setting in entry["settings"].items():
                show(f"  --{name} {json.dumps(setting['value'])}\n      {setting['meaning']}")
        show("")
    return 0
