"""Finding the image that a table names."""

import unicodedata
from pathlib import Path

import pytest

from burnish.readers import read_records
from tests.readers.drawn import as_csv, checked, save, save_picture
from tests.readers.numbered import NUMBERS, expected, images, labelled_rows, seen, table


@pytest.mark.parametrize(
    "spell",
    ["{}.png", " ./images/{}.png", "ROOT/images/{}.png", "C:\\Users\\me\\images\\{}.png", "Images/{}.PNG", "{}"],
)
def test_an_image_is_found_however_its_path_is_written(tmp_path, spell):
    images(tmp_path / "images")
    path = save(tmp_path / "a.csv", table(NUMBERS, spell.replace("ROOT", str(tmp_path))))
    assert seen(read_records(path)) == expected(NUMBERS)


def test_names_match_across_unicode_forms(tmp_path):
    save_picture(tmp_path / unicodedata.normalize("NFD", "café.png"), 0)
    assert seen(read_records(save(tmp_path / "a.csv", "image,label\ncafé.png,x\n")), "label") == [(0, "x")]


def test_a_missing_image_is_never_replaced_by_its_namesake(tmp_path):
    images(tmp_path / "cat", [0, 1])
    images(tmp_path / "dog", [0, 2])
    data = checked(save(tmp_path / "a.csv", "image,label\ncat/0.png,c\ncat/1.png,c\ncat/2.png,c\n"))
    assert [(row.line, "is missing" in row.problem) for row in data.report.skipped] == [(4, True)]
    data = checked(save(tmp_path / "b.csv", "image,label\n0.png,c\n1.png,c\n2.png,d\n"))
    assert [(row.line, "could be" in row.problem) for row in data.report.skipped] == [(2, True)]


def test_another_data_set_next_door_is_not_searched(tmp_path):
    images(tmp_path / "old_data" / "images")
    assert checked(save(tmp_path / "new_data" / "a.csv", table(NUMBERS))).rows == []


def test_a_tables_name_chooses_between_folders_with_the_same_names(tmp_path):
    save_picture(tmp_path / "train" / "a.png", 0)
    save_picture(tmp_path / "val" / "a.png", 1)
    assert seen(read_records(save(tmp_path / "val.csv", "image,label\na.png,x\n")), "label") == [(1, "x")]


def test_each_split_of_one_table_finds_its_own_folder(tmp_path):
    rows = [("file_name", "label", "split")]
    for split, first in (("train", 0), ("val", 3)):
        for at in range(3):
            save_picture(tmp_path / split / f"{at}.png", first + at)
        rows += labelled_rows(range(3), split)
    data = checked(save(tmp_path / "labels.csv", as_csv(rows)))
    assert [Path(record.image).parent.name for record in (*data.train, *data.val)] == ["train"] * 3 + ["val"] * 3
