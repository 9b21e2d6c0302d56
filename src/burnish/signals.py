"""SIGINT and SIGTERM: stop at once, or hold the stop until the work is safe."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from burnish.errors import Interrupted


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {
        signum: signal.signal(signum, lambda received, _frame: handler(received))
        for signum in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signum, old in previous.items():
            signal.signal(signum, signal.SIG_DFL if old is None else old)


@contextmanager
def stop_at_once() -> Iterator[None]:
    """Either signal raises `Interrupted` wherever the program is."""

    def stop(signum: int) -> None:
        raise Interrupted(signum)

    with _handled_by(stop):
        yield


@dataclass
class HeldSignal:
    signum: int | None = None


@contextmanager
def held() -> Iterator[HeldSignal]:
    """Note a signal for the caller to poll, and raise `Interrupted` on leaving. A second Ctrl-C does not wait."""
    received = HeldSignal()

    def note(signum: int) -> None:
        if received.signum == signum == signal.SIGINT:
            raise Interrupted(signum)
        received.signum = signum

    with _handled_by(note):
        yield received
    if received.signum is not None:
        raise Interrupted(received.signum)
