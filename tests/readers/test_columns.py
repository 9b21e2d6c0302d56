"""The roles of a table's columns, and its column of splits."""

import pytest

from tests.readers.drawn import as_csv, as_lines, checked, rows_of, save, warnings_of
from tests.readers.numbered import images, labelled_rows


@pytest.mark.parametrize(
    "content, roles",
    [
        ("0.png,A dog runs fast\n", {"caption": "A dog runs fast"}),
        ("0.png\tdog\n", {"label": "dog"}),
        ("dog,0.png\n", {"label": "dog"}),
        ("dog\t0.png#1\t\n", {"caption": "dog"}),
        ("Title\n0.png#0;dog\n", {"caption": "dog"}),
        ("img,Class,slide\n0.png, dog ,s1\n", {"label": "dog", "slide": "s1"}),
        ("image,question,answer\n0.png,How many?,2\n", {"question": "How many?", "answer": "2"}),
        ("image_name| comment_number| comment\n0.png| 0| A dog\n", {"caption": "A dog", "comment_number": "0"}),
        ('{"0.png": "A dog runs fast"}', {"caption": "A dog runs fast"}),
    ],
)
def test_columns_beside_an_image_get_their_roles(tmp_path, content, roles):
    images(tmp_path, [0])
    assert rows_of(save(tmp_path / "a.txt", content)) == [{"image": str(tmp_path / "0.png"), **roles}]


def test_a_column_that_may_be_the_label_is_pointed_out(tmp_path):
    images(tmp_path, [0])
    warnings = warnings_of(checked(save(tmp_path / "a.csv", "image,illness\n0.png,flu\n")))
    assert '"illness"' in warnings
    assert "--data.label_column" in warnings


def test_a_few_remarks_beside_labels_are_no_captions(tmp_path):
    images(tmp_path)
    rows = [("image", "label", "comment"), *labelled_rows([0], "a bit dark"), *labelled_rows(range(1, 6), "")]
    assert checked(save(tmp_path / "a.csv", as_csv(rows))).kind == "images"


def test_one_unknown_split_does_not_put_test_rows_into_training(tmp_path):
    splits = ["train"] * 20 + ["val", "test", "holdout"]
    rows = [("input", "target", "split"), *((f"in {n}", f"out {n}", split) for n, split in enumerate(splits))]
    data = checked(save(tmp_path / "pairs.csv", as_csv(rows)))
    assert [len(data.train), len(data.val), len(data.test)] == [20, 1, 1]
    assert '"holdout"' in "\n".join(data.report.lines())


def test_a_split_that_first_appears_far_down_is_read(tmp_path):
    rows = [{"input": f"in {n}", "target": "out"} | ({"split": "val"} if n >= 300 else {}) for n in range(303)]
    assert [record.input for record in checked(save(tmp_path / "a.jsonl", as_lines(rows))).val] == [
        f"in {n}" for n in (300, 301, 302)
    ]
