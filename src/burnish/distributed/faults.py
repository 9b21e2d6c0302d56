"""When one rank fails, the others only see a connection close. The first fault is left in the store for them all."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from burnish.distributed.group import connected, failure_noted, is_launched, working_as, world
from burnish.errors import BurnishError, CheckFailed, Diverged, InputError, Interrupted, MachineError

LOST_RANK = "A rank ended without a word, as when it is killed or its node runs out of memory."

_KINDS = {kind.__name__: kind for kind in (InputError, MachineError, CheckFailed, Diverged, BurnishError)}
_LOST_CONNECTION = re.compile(r"Connection (closed|reset)|gloo/transport|NCCL error|Operation timed out")
_SECONDS_TO_NOTICE, _SECONDS_TO_FINISH = 3, 25
_attempts = 0


def as_text(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return json.dumps({"signal": getattr(error, "signum", 2)})
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
    message = str(error) if kind else f"Rank {world().rank} failed with {error!r}. Its traceback is in its output."
    return json.dumps({"kind": kind or "MachineError", "message": message})


def from_text(text: str) -> BurnishError | Interrupted:
    fault = json.loads(text)
    return Interrupted(fault["signal"]) if "signal" in fault else _KINDS[fault["kind"]](fault["message"])


@contextmanager
def joined() -> Iterator[None]:
    """Work together with the other ranks, if there are any. An error leaves all of them, and one is to report it."""
    global _attempts
    if world().size > 1 or not is_launched():
        yield
        return
    from torch.distributed import PrefixStore

    everyone, _attempts = connected(), _attempts + 1
    with working_as(replace(everyone, store=PrefixStore(f"attempt {_attempts}", everyone.store))):
        try:
            with failure_noted(), faults_explained():
                yield
        except (BurnishError, Interrupted) as error:
            with suppress(RuntimeError):  # the store has gone with its node
                _leave(error)
            raise


@contextmanager
def faults_explained() -> Iterator[None]:
    """Raise the first fault of any rank in place of what it did to this one."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        present = world()
        if present.size == 1:
            raise
        is_lost = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
        first = own = as_text(MachineError(f"{LOST_RANK} The same command resumes the run.") if is_lost else error)
        with suppress(RuntimeError):
            first = present.store.compare_set("fault", "", own).decode()
            if present.rank == 0:
                present.store.set("noticed", "")
        if not is_lost and (first == own or not isinstance(error, BurnishError | KeyboardInterrupt)):
            raise
        raise from_text(first) from error


def _leave(error: BurnishError | Interrupted) -> None:
    """torchrun ends every rank once one has ended, so the others give the first time to write the run's status."""
    rank, store = world().rank, world().store
    if rank > 0 and _appears(store, "noticed", _SECONDS_TO_NOTICE):
        _appears(store, "left", _SECONDS_TO_FINISH)
    if isinstance(error, BurnishError):
        error.is_told_elsewhere = store.add("told", 1) > 1
    if rank == 0:
        store.set("left", "")


def _appears(store: Any, key: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (found := store.check([key])) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(found)
