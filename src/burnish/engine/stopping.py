"""Holding SIGINT and SIGTERM until a step is done, also where they reach a loader's workers."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.data._utils import signal_handling

from burnish import signals


@contextmanager
def held_for_saving() -> Iterator[signals.HeldSignal]:
    with signals.held() as received, _worker_deaths_deferred():
        yield received


@contextmanager
def _worker_deaths_deferred() -> Iterator[None]:
    """torch raises wherever the program is when a worker dies, even inside a save. The next fetch notices as well."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal_handling._set_SIGCHLD_handler()  # torch does this once; now, it cannot happen in between
    previous = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if previous is None else previous)
