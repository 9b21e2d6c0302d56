import argparse
import os
import re

from burnish.cli.models import add_model, load_able, positive
from burnish.cli.output import show, show_items
from burnish.errors import InputError

_FILE_NAME = re.compile(r"\S+\.(txt|csv|tsv|jsonl?|parquet|xlsx)", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text", metavar="TEXT_OR_FILE", help="one input, a text file of them, or a table")
    parser.add_argument("--beams", type=positive, metavar="N", help="default: what the model was released with")
    for role in ("input", "target"):
        parser.add_argument(f"--data.{role}_column", dest=f"{role}_column", metavar="NAME", help=f"a table's {role}s")


def run(args: argparse.Namespace) -> int:
    from burnish.config.shared import DataSettings
    from burnish.readers import read_texts

    is_file = os.path.exists(args.text)
    if not is_file and _FILE_NAME.fullmatch(args.text):
        raise InputError(f"There is no file {args.text}. Check the path; to use it as text, put it in a file.")
    columns = DataSettings(input_column=args.input_column, target_column=args.target_column)
    texts = read_texts(args.text, columns) if is_file else [args.text]
    answers = iter(load_able(args, "generate").generate(filter(str.strip, texts), beams=args.beams))
    outputs = [next(answers) if text.strip() else "" for text in texts]  # so that lines out match lines in
    if is_file or args.json:
        show_items(({"input": text, "text": output} for text, output in zip(texts, outputs)), args.json, "{text}")
    else:
        show(outputs[0])
    return 0
