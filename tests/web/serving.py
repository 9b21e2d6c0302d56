"""A real server on a free port of the loopback address."""

from contextlib import contextmanager

import httpx

from burnish.web.guard import Access
from burnish.web.playground import Catalogue, Options
from burnish.web.server import create_app, listening


@contextmanager
def served(root, access=None, data=None):
    """Yields a client for it."""
    app = create_app(Catalogue(root, Options(data, "cpu", "fp32")), access or Access())
    with (
        listening(app, "127.0.0.1", 0) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=120) as client,
    ):
        yield client
