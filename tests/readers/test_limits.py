import tarfile
import tracemalloc

import pytest

from burnish.errors import InputError
from burnish.readers import read_records, record, shards
from tests.readers.drawn import checked, save

LIMIT = record.MAX_LINE_CHARACTERS


@pytest.mark.parametrize("name, start", [("a.csv", "input,target\na,b\n"), ("a.jsonl", '{"input": "a"}\n\n')])
def test_an_endless_line_is_refused_without_being_held(tmp_path, name, start):
    path = save(tmp_path / name, start + "x" * 5 * LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 3: the line is over the limit"):
            read_records(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMIT
    finally:
        tracemalloc.stop()


def test_an_endless_quoted_cell_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: a quoted cell runs on"):
        read_records(save(tmp_path / "a.csv", 'input,target\na,"' + ("x" * 999 + "\n") * (LIMIT // 900)))


def test_a_table_on_one_line_is_refused(tmp_path):
    with pytest.raises(InputError, match="limit of 20,000 columns"):
        read_records(save(tmp_path / "a.csv", "input,target," + "a,b," * 1_000_000))


def test_a_long_document_is_within_the_limit(tmp_path):
    text = "word, " * 100_000
    assert read_records(save(tmp_path / "a.csv", f'input,target\n"{text}",b\n'))[0].input == text


def test_a_stray_quote_on_every_line_costs_no_good_row(tmp_path):
    data = checked(save(tmp_path / "a.csv", "input,target\n" + "".join(f'{n},"x\n{n},y\n' for n in range(2000))))
    assert (len(data.rows), len(data.report.skipped)) == (2000, 2000)


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize("depth", [record.MAX_JSON_DEPTH + 5, 100_000])
def test_deep_json_is_refused(tmp_path, suffix, depth):
    text = '{"input": "a", "target": "b", "more": ' + "[" * depth + "]" * depth + "}\n"
    with pytest.raises(InputError, match="nested deeper than the limit"):
        read_records(save(tmp_path / f"a{suffix}", text))


def test_a_huge_member_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("a.png")
    member.size = record.MAX_MEMBER_BYTES + 1
    with pytest.raises(InputError, match=r"a\.png is over the limit"):
        read_records(save(tmp_path / "a.tar", member.tobuf()))


def test_too_many_members_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_ARCHIVE_MEMBERS", 10)
    content = b"".join(tarfile.TarInfo(f"{n}.txt").tobuf() for n in range(11))
    with pytest.raises(InputError, match="limit of 10 members"):
        read_records(save(tmp_path / "a.tar", content))


def test_what_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    import openpyxl
    import pyarrow
    import pyarrow.parquet

    monkeypatch.setattr(record, "MAX_MEMBER_BYTES", 1000)
    monkeypatch.setattr(record, "_MAX_GROWTH", 2)
    pyarrow.parquet.write_table(pyarrow.table({"input": ["x" * 100_000]}), tmp_path / "a.parquet")
    openpyxl.Workbook().save(tmp_path / "a.xlsx")
    save(tmp_path / "a.txt", "x" * 100_000)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "a.txt", "a.txt")
    for name in ("a.parquet", "a.xlsx", "a.tgz"):
        with pytest.raises(InputError, match="unpacks to more than the limit"):
            read_records(tmp_path / name)
