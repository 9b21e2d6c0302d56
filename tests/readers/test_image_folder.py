"""Folders as classes and splits."""

import sys
from pathlib import Path

import pytest

from tests.readers.drawn import checked, save, save_picture, warnings_of
from tests.readers.numbered import images


def labels_by_split(root, names, **settings):
    for n, name in enumerate(names):
        save_picture(root / name, n)
    data = checked(root, **settings)
    return data, {Path(record.image).relative_to(root).as_posix(): record.label for record in data.rows}


@pytest.mark.parametrize(
    "labels",
    [
        {"a.png": None, "b.JPG": None},
        {"photos/a.png": None, "photos/b.png": None},
        {"cat/a.png": "cat", "dog/old/b.png": "dog", "loose.png": None},
        {"pets/cat/a.png": "cat", "pets/dog/b.png": "dog"},
        {"bus/a.png": "bus", "train/b.png": "train", "test tube/c.png": "test tube"},
    ],
)
def test_folders_name_the_classes(tmp_path, labels):
    assert labels_by_split(tmp_path, labels)[1] == labels


@pytest.mark.parametrize("spell", ["{split}/{label}", "data/{split}_set/{label}", "{label}/{split}"])
def test_folders_name_the_splits(tmp_path, spell):
    places = [("Train", "cat"), ("Train", "dog"), ("valid", "dog")]
    data, _ = labels_by_split(tmp_path, [spell.format(split=s, label=c) + "/a.png" for s, c in places])
    assert [[record.label for record in side] for side in (data.train, data.val)] == [["cat", "dog"], ["dog"]]
    assert 'missing from the validation data, and so not judged: "cat"' in warnings_of(data)


def test_a_lone_validation_folder_is_a_class_that_training_knows(tmp_path):
    save_picture(tmp_path / "held" / "dog" / "a.png", 9)
    images(tmp_path / "pets" / "cat", [0])
    images(tmp_path / "pets" / "dog", [1])
    data = checked(tmp_path / "pets", val=tmp_path / "held")
    assert [record.label for record in data.val] == ["dog"]


def test_an_unlabelled_test_folder_and_its_list_are_left_out(tmp_path):
    save(tmp_path / "test.csv", "image\ntest/a.png\n")
    data, labels = labels_by_split(tmp_path, ["train/cat/a.png", "train/dog/a.png", "test/a.png"])
    assert sorted(labels.values()) == ["cat", "dog"]
    assert "test split" in warnings_of(data)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege on Windows")
def test_hidden_files_loops_boxes_and_runs_do_no_harm(tmp_path):
    root = tmp_path / "pets"
    for name in (".thumbs/a.png", "__MACOSX/cat/a.png", "cat/._a.png", "run/release/a.png", "../outside.png"):
        save_picture(root / name, 9)
    for name in ("run/config.yaml", "run/summary.json", "cat/a.txt", "dog/a.txt"):
        save(root / name, "0 0.5 0.5 0.1 0.1\n")
    for link, target in (("cat/loop", root), ("dog/up", tmp_path), ("alias", root / "cat"), ("self", root / "self")):
        (root / link).symlink_to(target)
    assert labels_by_split(root, ["cat/a.png", "dog/a.png"])[1] == {"cat/a.png": "cat", "dog/a.png": "dog"}


@pytest.mark.parametrize("other", ["unlabeled/a.png", "holdout/cat/a.png"])
def test_classes_under_train_are_found_beside_another_folder(tmp_path, other):
    for n, name in enumerate(["train/cat/a.png", "train/cat/b.png", "train/dog/a.png", "train/dog/b.png", other]):
        save_picture(tmp_path / name, n)
    data = checked(tmp_path)
    assert {record.label for record in (*data.train, *data.val)} == {"cat", "dog"}
    assert "belong to no split" in warnings_of(data)
