import itertools
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.errors import InputError
from burnish.metrics.sql_execution import Databases, same_result
from tests.recipes.seq2seq.tiny import write_databases

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"


@pytest.fixture
def databases(tmp_path):
    write_databases(tmp_path / "data #1?" / "harbour")
    return Databases(tmp_path / "data #1?", max_seconds=0.3, max_rows=50)


def judge(databases, prediction, *references, name="harbour"):
    return databases.judge([name], [prediction], [references])[0]


@pytest.mark.parametrize(
    ("prediction", "reference", "correct"),
    [
        ("select NAME from boats where age <= 2", "SELECT name FROM boats WHERE age < 3;", True),
        ("SELECT name FROM boats WHERE age = 3", "SELECT name FROM boats WHERE age <= 3", False),
        ("SELECT size, name FROM boats ORDER BY size", "SELECT name, size FROM boats", True),
        ("SELECT name FROM boats ORDER BY size", "SELECT name FROM boats ORDER  BY age", False),
        ("SELECT name FROM boats ORDER BY size", "SELECT name FROM boats WHERE name != 'order by'", True),
        ("SELECT DISTINCT age % 2 FROM boats", "SELECT age % 2 FROM boats", False),
        ('SELECT age FROM boats WHERE name = "boats 4"', "SELECT 4.0", True),
        ("SELECT CAST(x'ff' AS TEXT)", "SELECT CAST(x'fe' AS TEXT)", False),
        ("SELECT name FROM boats WHERE age > 50", "SELECT name FROM boats WHERE 0", True),
        *(
            (bad, "SELECT name FROM boats WHERE 0", False)
            for bad in ("", "-- none", "SELEC", "SELECT \0", "SELECT 1; SELECT 2")
        ),
    ],
)
def test_verdicts(databases, prediction, reference, correct):
    assert judge(databases, prediction, reference).correct is correct


def test_any_reference_that_runs_counts(databases):
    assert judge(databases, "SELECT 2", "SELECT 1", "SELECT nothing", "SELECT 2").correct


def test_an_example_without_a_database_or_a_working_reference_is_not_judged(databases):
    assert judge(databases, "SELECT 1", "SELECT 1", name="../harbour/harbour").correct is None
    assert judge(databases, "SELECT 1", "SELECT nothing").correct is None
    assert "more than 50 rows" in judge(databases, "SELECT 1", ENDLESS.format("x")).reason


def test_endless_queries_are_stopped(databases):
    assert judge(databases, ENDLESS.format("count(*)"), "SELECT 1").reason == "ran for over 0.3 s"
    assert judge(databases, ENDLESS.format("x"), "SELECT 1").reason == "returns more than 1 rows"


@pytest.mark.parametrize(
    "query",
    ["DELETE FROM boats", "DROP TABLE boats", "PRAGMA user_version = 3", "ATTACH '{}' AS new", "VACUUM INTO '{}'"],
)
def test_no_query_changes_or_makes_a_file(databases, tmp_path, query):
    with closing(sqlite3.connect(databases.find("harbour"))) as connection:
        connection.execute("PRAGMA journal_mode = wal")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    assert judge(databases, query.format(tmp_path / "new.db"), "SELECT name FROM boats WHERE 0").correct is False
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_one_file_serves_every_row(databases):
    assert judge(Databases(databases.find("harbour")), "SELECT 10", "SELECT count(*) FROM boats", name=None).correct


@pytest.mark.parametrize(("name", "problem"), [("absent", "does not exist"), (".", "holds no file")])
def test_a_path_without_databases_is_refused(tmp_path, name, problem):
    with pytest.raises(InputError, match=problem):
        Databases(tmp_path / name)


tables = st.lists(st.tuples(*[st.sampled_from([0, None])] * 3), min_size=2, max_size=3)


@settings(derandomize=True, max_examples=150)
@given(tables, tables, st.booleans())
def test_the_column_search_agrees_with_trying_every_order(rows, expected, ordered):
    view = list if ordered else Counter
    reordered = ([tuple(row[place] for place in order) for row in rows] for order in itertools.permutations(range(3)))
    assert same_result(rows, expected, ordered) == any(view(one) == view(expected) for one in reordered)
    assert same_result([row[::-1] for row in reversed(rows)], rows, ordered=False)
