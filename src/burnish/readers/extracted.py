"""Images that live inside another file, copied to the cache."""

import hashlib
import os
from contextlib import suppress
from typing import NamedTuple

from burnish.files import PARTIAL, cache_root, require_space, writing
from burnish.readers.names import is_image_name


class Extracted(NamedTuple):
    path: str
    name: str


def extract(content: bytes, name: str) -> str:
    """The copy is named after its content, so no name in an archive decides where anything is written."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    suffix = os.path.splitext(name.rstrip())[1].lower() if is_image_name(name) else ""
    path = cache_root().absolute() / "images" / digest[:2] / (digest + suffix)
    with suppress(OSError):
        if path.stat().st_size == len(content):
            return str(path)
    require_space(path.parent, len(content), "unpacking images", "Free some space, or set BURNISH_CACHE.")
    # No sync for each of many small files: one that a power cut leaves short is written again.
    aside = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.write_bytes(content)
        aside.replace(path)
    return str(path)
