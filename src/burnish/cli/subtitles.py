"""A narration as SRT or WebVTT."""

import html
from collections.abc import Iterable, Iterator
from typing import Any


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
