"""Who works together now. Only training joins the other ranks, so a user's own distributed program is left alone."""

import atexit
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from burnish.errors import MachineError

_PATIENCE = timedelta(days=1)  # the first rank checks the data and writes the release while the others wait
_SECONDS_TO_MEET, _SECONDS_TO_PART = 900, 15


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this node."""
    host: Any = None
    """A gloo group for Python values, which never waits for a device."""
    saving: Any = None
    """Another, for the thread that writes checkpoints."""
    store: Any = None


_present = World()
_has_failed = False


def world() -> World:
    return _present


@contextmanager
def working_as(chosen: World) -> Iterator[None]:
    global _present
    previous, _present = _present, chosen
    try:
        yield
    finally:
        _present = previous


def alone() -> AbstractContextManager[None]:
    """For work in which the other ranks take no part."""
    return working_as(World())


def is_launched() -> bool:
    """Whether this process is one of several: started by torchrun, or in a process group of the user's."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


@cache
def connected() -> World:
    import torch
    from torch import distributed

    if sys.platform == "win32" or not distributed.is_available():
        raise MachineError("Several processes train together on Linux and macOS only. Start one, without torchrun.")
    if distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
    else:
        try:
            store, rank, size = next(distributed.rendezvous("env://"))
        except ValueError as error:
            raise MachineError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the other ranks cannot be found ({error}). "
                "Start burnish with torchrun or with --devices, or unset WORLD_SIZE."
            ) from error
        store = distributed.PrefixStore(_name_of_attempt(store, rank, size), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        atexit.register(_disconnect)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", min(size, torch.cuda.device_count() or size)))
    local_rank = int(os.environ.get("LOCAL_RANK", rank % local_size))
    host, saving = (distributed.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    return World(rank, size, local_rank, local_size, host, saving, store)


@contextmanager
def failure_noted() -> Iterator[None]:
    global _has_failed
    _has_failed = False
    try:
        yield
    except Exception:
        _has_failed = True
        raise


def _disconnect() -> None:
    """NCCL can wait here for ranks that are waiting for this one. After a failure, SIGALRM then ends the process."""
    from torch import distributed

    if distributed.is_initialized():
        signal.alarm(_SECONDS_TO_PART * _has_failed)
        distributed.destroy_process_group()
        signal.alarm(0)


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """A name that all ranks share and that no earlier start has used.

    torchrun keeps its store over restarts, with dead ranks' addresses in it, and nodes count restarts differently.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + _SECONDS_TO_MEET
    store.set(f"burnish/hello/{rank}", own)
    while time.monotonic() < deadline:
        if rank > 0 and store.check([f"burnish/answer/{own}"]):
            name: str = store.get(f"burnish/answer/{own}").decode()
            store.add(f"{name}/arrived", 1)
            return name
        if rank == 0:
            if store.add(f"{own}/arrived", 0) == size - 1:
                return own
            for hello in (f"burnish/hello/{other}" for other in range(1, size)):
                if store.check([hello]):
                    store.set(f"burnish/answer/{store.get(hello).decode()}", own)
        time.sleep(0.05)
    raise MachineError(
        f"Not all {size} ranks have started after {_SECONDS_TO_MEET // 60} minutes. Look at each node's log."
    )
