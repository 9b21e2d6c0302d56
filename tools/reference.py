"""Write the reference of commands, presets and settings from the code: `make reference`."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from burnish.cli import COMMANDS, command_parser
from burnish.cli.info import as_typed, meaning_of
from burnish.config.recipes import RECIPES
from burnish.config.resolve import described, presets, resolve
from burnish.config.shared import Settings

_OPENING = """\
<!-- Written by `make reference`. Change the code, not this file. -->

# Reference

[Commands](#commands) · [Settings](#settings) · {recipes}

## Commands

DATA is a file or a folder in [any of these layouts](data.md). MODEL is a run, a release or a name on the Hugging Face
Hub. Results go to standard output, and progress to standard error. With `--json` a command prints one JSON object, or
one JSON line for each item that it answers.

| exit code | meaning |
|---|---|
| 0 | done |
| 1 | a check failed, or training diverged |
| 2 | bad input or a machine fault. The message names the cure |
| 130, 143 | stopped by SIGINT or SIGTERM, after saving |

| variable | meaning |
|---|---|
| `BURNISH_CACHE` | where features and other work that can be done again are kept |
| `BURNISH_TOKEN` | the token of `burnish serve` |
| `BURNISH_TRACEBACK` | if set, an error shows its traceback |
| `HF_HOME`, `HF_HUB_OFFLINE` | where downloaded models are kept, and whether downloading is forbidden |

A model is downloaded once, and from then on needs no network. For a machine without one, run
`hf download NAME --local-dir FOLDER` on another, and name that folder in place of the model.
"""

_SETTINGS = """\
## Settings

Each is a flag, as `--train.lr 1e-4`; a key in the YAML file that `--config` names, as `lr` under `train`; or an entry
of `settings={"train.lr": 1e-4}` in Python. Flags override the file, and the file overrides the preset. An unknown name
is an error. A setting without a value is off or chosen by burnish, and the run's `config.yaml` records each choice.

Every recipe has these. Its own table below lists those to which it gives another value.
"""


def reference() -> str:
    links = " · ".join(f"[{recipe}](#{recipe})" for recipe in RECIPES)
    shared = described(Settings(recipe="", preset=""))
    parts = [_OPENING.format(recipes=links), *(part for name in COMMANDS for part in _command(name)), _SETTINGS]
    parts.append(_settings_table(shared))
    for recipe, entry in RECIPES.items():
        rows = [
            (f"`{name}`" + " (default)" * (name == entry.default_preset), _plain(purpose.rstrip(".")))
            for name, purpose in presets(recipe).items()
        ]
        settings = resolve(recipe)
        own = {name: setting for name, setting in described(settings).items() if setting != shared.get(name)}
        start = f", which starts from `{settings.model}`" if settings.model else ""
        parts += [
            f"## {recipe}",
            f"{entry.purpose[0].upper()}{entry.purpose[1:]}.",
            _table(("preset", "purpose"), rows),
            f"The values are those of `{entry.default_preset}`{start}. "
            f"`burnish presets {recipe} --preset NAME` shows another's.",
            _settings_table(own),
        ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _command(name: str) -> Iterator[str]:
    """From the arguments themselves: argparse's own layout varies with the terminal and with Python's version."""
    parser = command_parser(name)
    actions = [action for action in parser._actions if action.dest not in ("help", "json")]
    first = sorted(actions, key=lambda action: bool(action.option_strings))
    usage = (_spelled(each) if each.required else f"[{_spelled(each)}]" for each in first if _is_in_usage(each))
    yield f"### {name}"
    yield f"```text\n{' '.join([parser.prog, *usage])}\n```"
    yield _plain(f"{parser.description} {parser.epilog or ''}")
    if rows := [(f"`{_spelled(action)}`", _plain(action.help or "")) for action in first if action.help]:
        yield _table(("argument", "meaning"), rows)


def _is_in_usage(action: argparse.Action) -> bool:
    return action.required or not action.option_strings


def _spelled(action: argparse.Action) -> str:
    value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    words = [*action.option_strings[-1:], *([] if action.nargs == 0 else [value]), *["..."] * (action.nargs == "+")]
    return " ".join(map(str, words))


def _settings_table(settings: dict[str, dict]) -> str:
    rows = [(f"`{name}`", as_typed(own["value"]), _plain(meaning_of(own))) for name, own in settings.items()]
    return _table(("setting", "value", "meaning"), rows)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _plain(text: str) -> str:
    """Outside code spans, nothing is Markdown."""
    parts = " ".join(text.split()).split("`")
    return "`".join(part if at % 2 else re.sub(r"[*<]", r"\\\g<0>", part) for at, part in enumerate(parts))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(reference(), encoding="utf-8")
