"""What a contest is, and a clock that times any library's training steps from outside."""

import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


@dataclass
class Result:
    seconds: float
    items: float = 1
    flops_per_item: float | None = None
    note: str = ""
    outcome: object = None
    """What the peers should match: a score to reach, or the answers."""
    fell_short: bool = False
    """Whether it was stopped before its goal."""
    our_seconds: float | None = None
    """Where a peer sets the goal: burnish's time to it, which is infinite where there is none to compare."""


@dataclass
class Options:
    data: Path
    scratch: Path
    """The contender's own folder. Its parent lasts for the round."""
    bf16: bool
    """Whether bf16 is the faster precision here."""
    steps: int
    scenes: int
    minutes: float | None
    sql_run: str | None
    classify_run: str | None
    lasting: Path
    """A folder that all rounds and contests share, for converted models."""
    ours: Result | None
    """For a peer, what burnish did in this round."""


@dataclass
class Contest:
    title: str
    unit: str
    """A rate, or "s" for the time to a goal."""
    contenders: dict[str, Callable[[Options], Result]]
    """burnish first. A peer's name gives its settings."""
    rounds: int = 3
    only_with_bf16: tuple[str, ...] = ()
    """Peers that elsewhere would repeat another."""
    shows_memory: bool = True
    """Not where a contender starts a process of its own."""


class _EnoughSteps(BaseException):
    pass


@contextmanager
def step_times(stop_after=None):
    """The time at which each optimizer step ends. With `stop_after`, the block is left after so many."""
    times = []

    def note(*_):
        times.append(time.perf_counter())
        if len(times) == stop_after:
            raise _EnoughSteps

    with register_optimizer_step_post_hook(note), suppress(_EnoughSteps):
        yield times
