"""Made-up questions with their SQL, and the database that they are about."""

import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import transformers

NOISY = {"train.dropout": 0.1}


def rows():
    comparisons = {"under": "<", "over": ">"}
    return [
        {
            "input": f"{table} with {column} {word} {number}",
            "target": f"SELECT name FROM {table} WHERE {column} {sign} {number}",
            "db_id": "harbour",
        }
        for table, column, (word, sign), number in itertools.product(
            ["boats", "ships"], ["age", "size"], comparisons.items(), [2, 3, 5, 7, 8]
        )
    ]


def write_rows(path: Path, some) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in some), encoding="utf-8")
    return path


def bare_generate(release, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(release)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(release)
    inputs = tokenizer([model.config.prefix + text for text in texts], padding=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)


def write_data(folder: Path) -> Path:
    return write_rows(folder / "pairs.jsonl", rows())


def write_databases(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "harbour.sqlite")) as database, database:
        for table in ("boats", "ships"):
            database.execute(f"CREATE TABLE {table} (name TEXT, age INTEGER, size INTEGER)")
            database.executemany(
                f"INSERT INTO {table} VALUES (?, ?, ?)", [(f"{table} {age}", age, 3 * age % 10) for age in range(10)]
            )
    return folder
