import argparse
import html
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.cli.models import add_model, load_able, positive
from burnish.cli.output import show_items
from burnish.errors import InputError
from burnish.files import staged_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("video", metavar="VIDEO")
    parser.add_argument("--live", action="store_true", help="decide as the frames arrive")
    parser.add_argument("--threshold", type=float, help="lower gives more segments")
    parser.add_argument("--segments", type=positive, metavar="N", help="exactly so many segments")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write subtitles: FILE.srt or FILE.vtt")


def run(args: argparse.Namespace) -> int:
    if args.out and args.out.suffix.lower() not in (".srt", ".vtt"):
        raise InputError(f"{args.out}: subtitles are SRT or WebVTT. End the name with .srt or .vtt.")
    options = {} if args.threshold is None else {"threshold": args.threshold}
    shown = []
    for line in load_able(args, "narrate").narrate(args.video, live=args.live, segments=args.segments, **options):
        show_items([line], args.json, "{start:7.1f} s to {end:7.1f} s  {text}")
        shown.append(line)
    if args.out:
        with staged_file(args.out) as aside:
            aside.write_text("\n".join(subtitles(shown, web=args.out.suffix.lower() == ".vtt")), encoding="utf-8")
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
