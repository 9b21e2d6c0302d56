"""Listening. The server runs in a thread, which leaves signals and the first indexing to the main one."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from burnish import console
from burnish.errors import BurnishError, InputError, MachineError
from burnish.runs import is_run
from burnish.web.access import Access
from burnish.web.app import create_app
from burnish.web.catalogue import Catalogue, has_release
from burnish.web.playground import Options

_SECONDS_TO_STOP = 2


def serve(
    root: Path, host: str, port: int, other_names: Sequence[str], options: Options, announce: Callable[[str], None]
) -> None:
    """Serve until a signal comes. `announce` gets the address to open."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Name a run, or a folder that holds runs.")
    if options.data and not os.path.exists(options.data):
        raise InputError(f"--data is {options.data}, which does not exist. Name a folder or a table of images.")
    access = Access.when_bound_to(host, other_names, os.environ.get("BURNISH_TOKEN"))
    catalogue = Catalogue(root, options)
    with listening(create_app(catalogue, access), host, port) as bound_port:
        announce(address_to_open(host, bound_port, access))
        if access.any_address:
            console.warn("Others can reach this port, and plain HTTP hides nothing from them. An SSH tunnel is safer.")
        if is_run(root) and has_release(run := catalogue.find(None)):
            try:
                catalogue.playground(run).prepare()
            except BurnishError as error:
                console.warn(str(error))
        console.say("Ready. Ctrl-C stops the server.")
        while True:
            time.sleep(60)


def address_to_open(host: str, port: int, access: Access) -> str:
    name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{name}:{port}/" + (f"?token={access.token}" if access.token else "")


@contextmanager
def listening(app: FastAPI, host: str, port: int) -> Iterator[int]:
    """Yields the port, which the system picks if `port` is 0."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, UnicodeError) as error:
        raise MachineError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an acknowledgement
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_STOP
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join(_SECONDS_TO_STOP + 1)
