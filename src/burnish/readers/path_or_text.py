"""An argument that is either a text or a file's name. A mistyped name must not be answered as a text."""

import os
from contextlib import suppress
from difflib import get_close_matches

from burnish.console import warn
from burnish.errors import InputError
from burnish.readers.names import IMAGE_SUFFIXES


def reads_as_file(text: str, suffixes: tuple[str, ...]) -> bool:
    """By its spelling alone. A sentence that merely ends in a file's name, such as "an icon named a.png", does not."""
    words = text.split()
    if not words or os.path.splitext(words[-1])[1].lower() not in suffixes:
        return False
    return len(words) <= 2 or "/" in words[0] or "\\" in words[0] or words[-1][0] in "0123456789("


def is_meant_as_file(text: str, suffixes: tuple[str, ...]) -> bool:
    """Also by the folders that there are, which tell photos/cat.jgp from red/orange."""
    folder, name = os.path.split(os.path.expanduser(text))
    is_in_folder = bool(folder.strip("/\\")) and os.path.isdir(folder)
    return reads_as_file(text, suffixes) or (is_in_folder and (name.lower().endswith(suffixes) or " " not in name))


def names_image_file(query: str) -> bool:
    """Whether a query is an example image, and not a text. The name of one that does not exist is refused."""
    is_meant = is_meant_as_file(query, IMAGE_SUFFIXES)
    if os.path.isfile(query):
        return is_meant or bool(os.path.splitext(query)[1])
    if meant := _spelled_alike(query):
        raise InputError(f'There is no image file "{query}". Did you mean "{meant}"?')
    if is_meant:
        raise InputError(f'There is no image file "{query}". Check the path, or put the words in a sentence.')
    if query.lower().endswith(IMAGE_SUFFIXES):
        warn(f'There is no file "{query}", so it is taken as a text.')
    return False


def _spelled_alike(path: str) -> str | None:
    """An image of nearly that name, where the name has an ending, right or not."""
    folder, name = os.path.split(path)
    if os.path.splitext(name)[1][1:].isalnum():
        with suppress(OSError, ValueError):
            images = [each for each in os.listdir(folder or os.curdir) if each.lower().endswith(IMAGE_SUFFIXES)]
            return next((os.path.join(folder, each) for each in get_close_matches(name, images, 1, 0.8)), None)
    return None
