"""The commands that use a model."""

import argparse
import html
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.cli.arguments import add_images, add_model, comma_separated, load_able, positive
from burnish.cli.output import show, show_items, show_json, show_metrics
from burnish.errors import InputError
from burnish.outputs import EMBEDDINGS, SUBTITLES, check_file, output_file

_TEXT_FILES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "data", metavar="DATA", help="the data to measure on, by its test or val split; or a run, to compare with"
    )
    parser.add_argument(
        "--train",
        metavar="DATA",
        help="labelled images for nearest neighbours and the linear probe (default: DATA's own training split)",
    )


def run_eval(args: argparse.Namespace) -> int:
    from burnish.api.evaluate import evaluate_with_interval

    settings = {"train.device": args.device, "train.precision": args.precision, **args.overrides}
    show_metrics(*evaluate_with_interval(args.model, args.data, args.train, settings), args.json)
    return 0


def embed_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("--out", required=True, metavar="FILE.npz", help="gets the arrays `paths` and `embeddings`")
    parser.add_argument("--view", choices=("cls", "cls_mean"), default="cls", help="for a backbone (default: cls)")


def run_embed(args: argparse.Namespace) -> int:
    import numpy as np

    from burnish.inference.backbone import listed
    from burnish.readers.run_columns import with_run_columns

    names, images = listed(args.data, with_run_columns(args.model))
    with output_file(args.out, EMBEDDINGS, [args.data]) as aside, open(aside, "wb") as file:
        embeddings = load_able(args, "embed").embed(images, view=args.view)
        np.savez(file, paths=np.array(names), embeddings=embeddings)
    if args.json:
        show_json({"path": args.out, "images": len(names), "width": embeddings.shape[1]})
    else:
        show(f"Wrote {len(names):,} vectors of {embeddings.shape[1]} values to {args.out}")
    return 0


def search_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)
    parser.add_argument("query", metavar="QUERY", help="a text, or an image file")
    parser.add_argument("--top", type=positive, default=10, metavar="K", help="how many to print (default: 10)")


def run_search(args: argparse.Namespace) -> int:
    found = load_able(args, "search").search(args.data, args.query, top=args.top)
    place = "{start:.1f} s to {end:.1f} s" if "start" in found[0] else "{path}"
    show_items(found, args.json, "{score:6.3f}  " + place)
    return 0


def caption_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_images(parser)


def run_caption(args: argparse.Namespace) -> int:
    show_items(load_able(args, "caption").caption(args.data), args.json, "{path}\t{text}")
    return 0


def ask_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("image", metavar="IMAGE")
    parser.add_argument("question", metavar="QUESTION")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--choices", type=comma_separated, metavar="a,b,c", help="default: the training answers")
    how.add_argument("--free", action="store_true", help="let the decoder write the answer")


def run_ask(args: argparse.Namespace) -> int:
    show_items(
        [load_able(args, "ask").ask(args.image, args.question, args.choices, free=args.free)], args.json, "{text}"
    )
    return 0


def narrate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("video", metavar="VIDEO")
    parser.add_argument("--live", action="store_true", help="decide as the frames arrive")
    parser.add_argument("--threshold", type=float, help="lower gives more segments")
    parser.add_argument("--segments", type=positive, metavar="N", help="exactly so many segments")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write subtitles: FILE.srt or FILE.vtt")


def run_narrate(args: argparse.Namespace) -> int:
    if args.out and args.out.suffix.lower() not in (".srt", ".vtt"):
        raise InputError(f"{args.out}: subtitles are SRT or WebVTT. End the name with .srt or .vtt.")
    options = {} if args.threshold is None else {"threshold": args.threshold}
    if args.out:
        check_file(args.out, SUBTITLES, [args.video])
    shown = []
    for line in load_able(args, "narrate").narrate(args.video, live=args.live, segments=args.segments, **options):
        show_items([line], args.json, "{start:7.1f} s to {end:7.1f} s  {text}")
        shown.append(line)
    if args.out:
        with output_file(args.out, SUBTITLES) as aside:
            aside.write_text("\n".join(subtitles(shown, web=args.out.suffix.lower() == ".vtt")), encoding="utf-8")
    return 0


def generate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text", metavar="TEXT_OR_FILE", help="one input, a text file of them, or a table")
    parser.add_argument("--beams", type=positive, metavar="N", help="default: what the model was released with")
    parser.add_argument(
        "--databases", metavar="DIR", help="for SQL: take the first beam that runs, read-only, by each row's db_id"
    )
    for role in ("input", "target"):
        parser.add_argument(f"--data.{role}_column", dest=f"{role}_column", metavar="NAME", help=f"a table's {role}s")
    parser.add_argument("--data.input_template", dest="input_template", metavar="TEXT", help="default: the run's")


def run_generate(args: argparse.Namespace) -> int:
    from burnish.config.shared import DataSettings
    from burnish.readers import Record, read_inputs
    from burnish.readers.path_or_text import is_meant_as_file
    from burnish.readers.run_columns import with_run_columns
    from burnish.recipes.seq2seq.sql import database_of

    is_file = os.path.exists(args.text)
    if not is_file and is_meant_as_file(args.text, _TEXT_FILES):
        raise InputError(f"There is no file {args.text}. Check the path; to use it as text, put it in a file.")
    columns = DataSettings(
        input_column=args.input_column, target_column=args.target_column, input_template=args.input_template
    )
    rows = read_inputs(args.text, with_run_columns(args.model, columns)) if is_file else [Record(input=args.text)]
    texts, given = [row.input or "" for row in rows], [row for row in rows if (row.input or "").strip()]
    sql = {"databases": args.databases, "db_ids": list(map(database_of, given))} if args.databases else {}
    answers = iter(load_able(args, "generate").generate(filter(str.strip, texts), beams=args.beams, **sql))
    outputs = [next(answers) if text.strip() else "" for text in texts]  # so that lines out match lines in
    if is_file or args.json:
        show_items(({"input": text, "text": output} for text, output in zip(texts, outputs)), args.json, "{text}")
    else:
        show(outputs[0])
    return 0


def subtitles(lines: Iterable[dict[str, Any]], *, web: bool) -> Iterator[str]:
    if web:
        yield "WEBVTT\n"
    for number, line in enumerate(lines, 1):
        times = " --> ".join(_timestamp(line[end], "." if web else ",") for end in ("start", "end"))
        text = " ".join(line["text"].split())
        # SRT has no escapes, and players read <tags> and {codes} in it.
        plain = html.escape(text, quote=False) if web else text.translate(str.maketrans("<>{}", "‹›()"))
        yield f"{number}\n{times}\n{plain}\n"


def _timestamp(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds // 1000:02d}{point}{milliseconds % 1000:03d}"
