"""Execution accuracy: a query is right if it returns what a reference returns. No query can change or create a file."""

import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.files import sha256

Row = tuple[Any, ...]

_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_MAX_VALUE_BYTES = 16 << 20
_MAX_RESULT_BYTES = 256 << 20
_MAX_COLUMN_TRIALS = 10_000
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL)


class QueryFailed(Exception):
    """SQLite's reason, or the limit that was passed."""


@dataclass(frozen=True)
class QueryResult:
    correct: bool | None
    """None where the example cannot be judged."""
    reason: str = ""


class Databases:
    """The SQLite files under a folder, each known by its name without the suffix; or one file, for all rows."""

    def __init__(self, path: str | Path, max_seconds: float = 10.0, max_rows: int = 100_000) -> None:
        self.path, self.max_seconds, self.max_rows = Path(path).expanduser().absolute(), max_seconds, max_rows
        found = [file for file in self.path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file()]
        self._files = {file.stem: file for file in sorted(found, key=lambda file: (-len(file.parts), file))}
        if not (self._files or self.path.is_file()):
            problem = f"holds no file ending in {', '.join(_SUFFIXES)}" if self.path.is_dir() else "does not exist"
            raise InputError(f"{path} {problem}. Name a folder of SQLite files, or one such file.")

    def fingerprint(self, names: Iterable[str | None]) -> dict[str, str | None]:
        """By content, so that the files may move."""
        named = {f"database {name}": self.find(name) for name in set(names) if name}
        files = {"database": self.path} if self.path.is_file() else named
        return {key: sha256(file)[:16] if file else None for key, file in sorted(files.items())}

    def find(self, name: str | None) -> Path | None:
        return self.path if self.path.is_file() else self._files.get(name or "")

    def judge(
        self, names: Sequence[str | None], predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> list[QueryResult]:
        # sqlite3 swallows exceptions in its callbacks. Ctrl-C arrives on the main thread, so queries stay off it.
        with ThreadPoolExecutor(1) as thread:
            return list(thread.map(self._judge_one, names, predictions, references))

    def first_that_runs(self, names: Sequence[str | None], candidates: Sequence[Sequence[str]]) -> list[str | None]:
        with ThreadPoolExecutor(1) as thread:
            return list(thread.map(self._first_that_runs, names, candidates))

    def _first_that_runs(self, name: str | None, queries: Sequence[str]) -> str | None:
        if (file := self.find(name)) is None:
            return None
        for query in queries:
            with suppress(QueryFailed):
                run_query(file, query, self.max_seconds, self.max_rows)
                return query
        return None

    def _judge_one(self, name: str | None, prediction: str, references: Sequence[str]) -> QueryResult:
        file = self.find(name)
        if file is None:
            return QueryResult(None, f'there is no database "{name}"' if name else "db_id is empty")
        expected, failure = [], ""
        for reference in references:
            try:
                expected.append((run_query(file, reference, self.max_seconds, self.max_rows), is_ordered(reference)))
            except QueryFailed as error:
                failure = f"the reference fails: {error}"
        if not expected:
            return QueryResult(None, failure)
        try:
            rows = run_query(file, prediction, self.max_seconds, max(len(wanted) for wanted, _ in expected))
        except QueryFailed as error:
            return QueryResult(False, str(error))
        return QueryResult(any(same_result(rows, wanted, ordered) for wanted, ordered in expected))


def run_query(file: Path, query: str, max_seconds: float, max_rows: int) -> list[Row]:
    deadline = time.monotonic() + max_seconds
    # Even read-only, a database in WAL mode gets side files unless it is called immutable, which would hide a live log.
    options = "mode=ro" if Path(f"{file}-wal").exists() else "mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?{options}", uri=True)) as connection:
            connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
            # Read-only alone still lets ATTACH and VACUUM INTO write other files.
            connection.set_authorizer(
                lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
            )
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
            return _fetch(connection.execute(query), max_rows)
    except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
        raise QueryFailed(f"ran for over {max_seconds:g} s" if time.monotonic() > deadline else str(error)) from error


def _fetch(cursor: sqlite3.Cursor, max_rows: int) -> list[Row]:
    if cursor.description is None:  # an empty text runs, and would match every reference that returns nothing
        raise QueryFailed("there is no query")
    rows, size = [], 0
    for row in cursor:
        rows.append(row)
        size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if len(rows) > max_rows or size > _MAX_RESULT_BYTES:
            raise QueryFailed(f"returns more than {max_rows} rows" if len(rows) > max_rows else "returns too much")
    return rows


def is_ordered(query: str) -> bool:
    return re.search(r"\border\s+by\b", _QUOTED_OR_COMMENT.sub(" ", query), re.IGNORECASE) is not None


def same_result(rows: list[Row], expected: list[Row], ordered: bool) -> bool:
    """The same rows, each as often, under some order of the columns; and in the same order if `ordered`."""
    if len(rows) != len(expected) or (rows and len(rows[0]) != len(expected[0])):
        return False
    columns, wanted = list(zip(*rows)), list(zip(*expected))
    if ordered or not rows:
        return Counter(columns) == Counter(wanted)
    # Choose a column for each place in turn, and abandon a choice once the rows so far differ.
    choices: list[tuple[list[Row], list[Row]]] = [([], columns)]
    for _ in range(_MAX_COLUMN_TRIALS):
        if not choices:
            break
        chosen, left = choices.pop()
        if Counter(zip(*chosen)) != Counter(zip(*wanted[: len(chosen)])):
            continue
        if not left:
            return True
        for place in sorted({left.index(column) for column in left}, reverse=True):
            choices.append(([*chosen, left[place]], left[:place] + left[place + 1 :]))
    return False
