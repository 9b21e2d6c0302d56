"""A YAML file of settings, as people write and save it."""

import re
from pathlib import Path
from typing import Any

import yaml

from burnish.encoding import detect_encoding, read_text
from burnish.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Scalars as in YAML 1.2: `3e-4` is a number, `010` is ten, and `no`, `12:30` and dates stay text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    problem = f'"{key.value}" is already set on line {seen[key.value]}, so keep one of the two'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,30}(_[0-9]{3})*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_yaml(path: Path | str) -> dict[str, Any]:
    path = Path(path)
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a settings file. Is it the right file?")
    text = _with_plain_spaces(read_text(path, detect_encoding(path)))
    try:
        _check_size(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = "YAML is indented with spaces, and this line has a tab" if "'\\t'" in str(error) else error.problem
        if "double-quoted" in (error.context or "") and "escape" in str(problem):
            problem = "a backslash in double quotes starts an escape, so put Windows paths in single quotes"
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}.") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last three from tags: !!bool x
        raise InputError(f"{path} is not a YAML file: {str(error).splitlines()[0]}.") from error
    if len(documents) > 1:
        raise InputError(f'{path} holds several YAML documents. Remove the "---" between them.')
    if documents and not isinstance(documents[0], dict):
        raise InputError(f'{path}, line 1: expected settings as "name: value" lines, with a space after the colon.')
    return documents[0] if documents else {}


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
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"the alias *{event.anchor} stands inside its own anchor, so write the values out"
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(opened) > MAX_DEPTH:
            problem = f"values are nested deeper than the limit of {MAX_DEPTH} levels"
        if count > MAX_VALUES:
            problem = f"with its aliases spelt out, the file is over the limit of {MAX_VALUES:,} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
