"""`classify`."""

import argparse
import csv
import re
from pathlib import Path
from typing import Any

from burnish.cli.arguments import add_images, add_model, comma_separated, load_able, positive
from burnish.cli.output import show, show_items, show_json
from burnish.errors import InputError
from burnish.outputs import output_file, table_kind

_COLUMNS = ("path", "text", "score")
_FORMULA = re.compile(r"[\t\r\n]|\s*([=@]|[+-](?!\d+(\.\d+)?\Z))")  # a signed number is none


def classify_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("--top", type=positive, metavar="K", help="for a classifier: each image's K likeliest labels")
    parser.add_argument("--out", metavar="FILE.csv", help="write a table, with the columns path, text and score")
    parser.add_argument(
        "--labels", type=comma_separated, metavar="a,b,c", help='for vljepa: any texts; "quote one, to keep a comma"'
    )
    parser.add_argument("--template", default="{}", help='the text around each label, such as "a photo of {}"')


def run_classify(args: argparse.Namespace) -> int:
    if args.out is None:
        show_items(_classified(args), args.json, "{path}\t{text}\t{score:.3f}")
        return 0
    from burnish.readers.run_columns import settings_of_run

    of_run = filter(None, map(settings_of_run(args.model).get, ("data.path", "data.val", "data.test")))
    with output_file(args.out, table_kind("a table of predictions", _COLUMNS), [args.data, *of_run]) as aside:
        rows = _classified(args)
        write_predictions(aside, rows)
    if args.json:
        show_json({"path": args.out, "rows": len(rows)})
    else:
        show(f"Wrote {len(rows):,} predictions to {args.out}")
    return 0


def write_predictions(path: Path, rows: list[dict[str, Any]]) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # so that a semicolon starts no cell either
        table.writerow(_COLUMNS)
        for row in rows:
            texts = [f"'{text}" if _FORMULA.match(text) else text for text in (row["path"], row["text"])]
            table.writerow([*texts, round(row["score"], 6)])


def _classified(args: argparse.Namespace) -> list[dict[str, Any]]:
    model = load_able(args, "classify")
    if hasattr(model, "labels"):
        return model.classify(args.data, args.labels, template=args.template, top=args.top)
    if args.labels is None or args.top:
        raise InputError(
            f"{args.model} has no labels of its own, and gives each image the nearest of yours. "
            "Name them with --labels a,b,c, and leave --top out."
        )
    return model.classify(args.data, args.labels, template=args.template)
