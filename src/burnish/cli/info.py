"""What this burnish has: `presets` and `cache`."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.cli.output import show, show_json, show_table
from burnish.config.recipes import RECIPES
from burnish.config.resolve import described, presets, resolve
from burnish.files import cache_root, format_bytes, read_json

_NAME_COLUMN, _WIDEST = 32, 120

_PARTS = ("features", "images", "checks", "probes", "demo")  # only these are ever removed from the cache


def presets_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", choices=RECIPES, help="list this recipe's presets and its settings")
    parser.add_argument("--settings", action="store_true", help="list the settings of every recipe")
    parser.add_argument("--preset", help="list the settings with this preset's values (default: the default preset)")


def run_presets(args: argparse.Namespace) -> int:
    with_preset = [recipe for recipe in RECIPES if args.preset in presets(recipe)]
    with_settings = args.settings or args.recipe or args.preset
    found: dict[str, Any] = {}
    for recipe in [args.recipe] if args.recipe else with_preset or RECIPES:
        entry = RECIPES[recipe]
        found[recipe] = {"purpose": entry.purpose, "default": entry.default_preset, "presets": presets(recipe)}
        if with_settings:
            found[recipe]["settings"] = described(resolve(recipe, args.preset))
    if args.json:
        show_json(found)
        return 0
    for recipe, own in found.items():
        show("\n".join(preset_lines(recipe)) + "\n")
        if with_settings:
            show(f"Its settings, as in the preset {args.preset or own['default']}:")
            show("\n".join(setting_lines(own["settings"])) + "\n")
    if not with_settings:
        show("`burnish presets RECIPE` lists a recipe's settings, with their values and meanings.")
    return 0


def preset_lines(recipe: str) -> Iterator[str]:
    entry = RECIPES[recipe]
    yield _wrapped(f"{recipe}: {entry.purpose}", "", " " * 4)
    for name, purpose in presets(recipe).items():
        yield _explained(name + " (default)" * (name == entry.default_preset), purpose.rstrip("."), 24)


def setting_lines(settings: dict[str, dict[str, Any]], *, values: bool = True) -> Iterator[str]:
    for name, setting in settings.items():
        yield _explained(f"--{name} {as_typed(setting['value']) if values else ''}".rstrip(), meaning_of(setting))


def meaning_of(setting: dict[str, Any]) -> str:
    choices = ", ".join(map(str, setting["choices"]))
    return setting["meaning"] + (f" Choices: {choices}." if len(setting["choices"]) > 1 else "")


def as_typed(value: Any) -> str:
    """A value as a flag takes it. Nothing for one that is not set."""
    if isinstance(value, list) and value and not isinstance(value[0], list):
        return ",".join(map(as_typed, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _explained(name: str, meaning: str, column: int = _NAME_COLUMN) -> str:
    head, margin = f"  {name}  ".ljust(column), " " * column
    return _wrapped(meaning, head, margin) if len(head) == column else f"  {name}\n{_wrapped(meaning, margin, margin)}"


def _wrapped(text: str, first: str, others: str) -> str:
    width = max(60, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns - 2))
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=others, break_on_hyphens=False)


def cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The variable BURNISH_CACHE moves the cache. Downloaded models are kept by Hugging Face, not here."
    parser.add_argument("--clear", action="store_true", help="remove all of it; whatever is needed is computed again")


def run_cache(args: argparse.Namespace) -> int:
    root = cache_root()
    parts = [root / name for name in _PARTS if (root / name).is_dir()]
    folders = [folder for part in parts for folder in (sorted(part.iterdir()) if part.name == "features" else [part])]
    entries = {str(folder): {"holds": _name(folder), "bytes": _size(folder)} for folder in folders}
    total = sum(map(_size, parts))
    if args.clear:
        for part in parts:
            shutil.rmtree(part)
    if args.json:
        show_json({"path": str(root), "bytes": total, "entries": entries, "cleared": args.clear})
    elif args.clear:
        show(f"Removed {format_bytes(total)} from {root}")
    else:
        show(f"{root}: {format_bytes(total)}")
        show_table([[f"  {_name(folder)}", format_bytes(_size(folder))] for folder in folders])
    return 0


def _name(folder: Path) -> str:
    about = folder / "about.json"
    return read_json(about)["name"] if about.is_file() else folder.name


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
