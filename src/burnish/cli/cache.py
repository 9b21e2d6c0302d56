import argparse
import shutil
from pathlib import Path

from burnish.cli.output import show, show_json, show_table
from burnish.files import cache_root, format_bytes, read_json

# Only these are ever removed, in case the folder is not ours alone.
_PARTS = ("features", "images", "checks", "probes", "demo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The variable BURNISH_CACHE moves the cache. Downloaded models are kept by Hugging Face, not here."
    parser.add_argument("--clear", action="store_true", help="remove all of it; whatever is needed is computed again")


def run(args: argparse.Namespace) -> int:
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
