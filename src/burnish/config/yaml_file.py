"""A YAML file of settings, as people write and save it."""

import re
import warnings
from pathlib import Path
from typing import Any

from burnish.encoding import detect_encoding, read_text
from burnish.errors import InputError

with warnings.catch_warnings():  # it adds warning filters as it is imported
    from ruamel.yaml import YAML, events
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import MarkedYAMLError, YAMLError
    from ruamel.yaml.nodes import ScalarNode

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000


class _Constructor(SafeConstructor):
    """No setting is a date or a hexadecimal number, so `2024-01-02`, `2024_01` and `0x1f` are names."""

    def whole_number(self, node: ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?[0-9]{1,30}(_[0-9]{3})*", node.value) else node.value


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.whole_number)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:value", _Constructor.construct_yaml_str)  # a lone "="


def read_yaml(path: Path | str) -> dict[str, Any]:
    path = Path(path)
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a settings file. Is it the right file?")
    text = _with_plain_spaces(read_text(path, detect_encoding(path)))
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        _check_size(text)
        documents = [document for document in yaml.load_all(text) if document is not None]
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = "YAML is indented with spaces, and this line has a tab" if "'\\t'" in str(error) else error.problem
        if "double-quoted" in (error.context or "") and "escape" in str(problem):
            problem = "a backslash in double quotes starts an escape, so put Windows paths in single quotes"
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}.") from error
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:  # as for `!!bool x`, `%YAML 1.3`
        raise InputError(f"{path} is not a YAML file: {str(error).splitlines()[0]}.") from error
    if len(documents) > 1:
        raise InputError(f'{path} holds several YAML documents. Remove the "---" between them.')
    if documents and not isinstance(documents[0], dict):
        raise InputError(f'{path}, line 1: expected settings as "name: value" lines, with a space after the colon.')
    return documents[0] if documents else {}


def list_from(text: str) -> Any:
    """A flag's `a,b` or `[a, b]` as a list of texts. Anything else stays as it is, for the setting to refuse."""
    try:
        return YAML(typ="base", pure=True).load(text if text.lstrip().startswith("[") else f"[{text}]")
    except YAMLError:
        return text


def _with_plain_spaces(text: str) -> str:
    """Editors and web pages put in tabs and no-break spaces. Only an indent of both tabs and spaces is ambiguous."""
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)[\t\xa0]+", lambda found: " " * len(found[0]), text)
    if not re.search(r"(?m)^ +\S", text):
        text = re.sub(r"(?m)^\t+", lambda found: "  " * len(found[0]), text)
    return "\n".join(line.rstrip("\t ").replace("\t#", " #") for line in text.split("\n"))


def _check_size(text: str) -> None:
    """Count the values with every alias spelt out, before any is built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        problem = None
        if isinstance(event, events.AliasEvent):
            count += sizes.get(event.anchor, 1)
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"the alias *{event.anchor} stands inside its own anchor, so write the values out"
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, events.ScalarEvent):
            count += 1
        if len(opened) > MAX_DEPTH:
            problem = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
        if count > MAX_VALUES:
            problem = f"with its aliases spelt out, the file is over the limit of {MAX_VALUES:,} values"
        if problem:
            raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
