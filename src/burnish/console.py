"""What a command says while it works. All of it goes to standard error, and to the "burnish" logger."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

logger = logging.getLogger("burnish")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(logging.NullHandler())

_SECONDS_BETWEEN_LOG_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Advance(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found.group()):02x}", text)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _emit(level: int, text: str) -> None:
    if _is_first_rank():
        logger.log(level, text)
        print(printable(text), file=sys.stderr, flush=True)


def say(text: str) -> None:
    _emit(logging.INFO, text)


def warn(text: str) -> None:
    _emit(logging.WARNING, f"Warning: {text}")


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere, such as in a log file or a notebook, a line every half minute."""
    if not (_is_first_rank() and sys.stderr.isatty()):
        yield _LogLines(description, total, done)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(description, total=total, completed=done, note="")

        def advance(count: int = 1, note: str = "") -> None:
            if note:
                bar.update(task, note=note)
            bar.advance(task, count)

        yield advance


class _LogLines:
    def __init__(self, description: str, total: int, done: int) -> None:
        self.description, self.total, self.note = description, total, ""
        self.done = self.done_at_start = done
        self.started = self.last_line = time.monotonic()

    def __call__(self, count: int = 1, note: str = "") -> None:
        self.done += count
        self.note = note or self.note
        now = time.monotonic()
        if now - self.last_line >= _SECONDS_BETWEEN_LOG_LINES and self.done_at_start < self.done < self.total:
            self.last_line = now
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_at_start)
            say(f"{self.description}: {self.done}/{self.total}, {format_seconds(left)} left  {self.note}".rstrip())
