"""The code in the manual's pages."""

import re
import shlex
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def code_blocks(page):
    """Each block's language and text, in order."""
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(block):
    """The words after `burnish` on each line that starts with it."""
    lines = (line.removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("burnish ")]
