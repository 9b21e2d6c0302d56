import io
import json
import sys
import tarfile
import unicodedata
from pathlib import Path

import pytest

from burnish.errors import InputError, MachineError
from burnish.files import cache_root
from burnish.readers import open_image, read_records
from tests.readers.drawn import as_csv, as_lines, checked, picture, rows_of, save, save_picture, warnings_of

SPLITS = {"train": [0, 1, 2], "val": [3, 4], "test": [5]}
NUMBERS = range(6)
SEED_OF = {picture(n).tobytes(): n for n in NUMBERS}


def captions(n):
    return [f'A "red" dog, number {n} .', f"Un café {n}"]


def images(folder, numbers=NUMBERS):
    for n in numbers:
        save_picture(folder / f"{n}.png", n)


def png(n):
    content = io.BytesIO()
    picture(n).save(content, "PNG")
    return content.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def table(numbers, spell="{}.png"):
    return as_csv([("image", "caption"), *((spell.format(n), text) for n in numbers for text in captions(n))])


def tables_named_after_splits(root):
    images(root / "Images")
    for split, numbers in SPLITS.items():
        save(root / f"{split}.csv", table(numbers, "Images\\{}.png"))


def split_column(root):
    images(root / "anywhere" / "deep")
    rows = [{"File Name": f"{n}.PNG", "Text": captions(n), "Split": s} for s, ns in SPLITS.items() for n in ns]
    save(root / "rows.jsonl", as_lines(rows))


def flickr_original(root):
    images(root / "Flickr8k_Dataset" / "Flicker8k_Dataset")
    save(root / "__MACOSX" / "._0.png", "junk")
    text = root / "Flickr8k_text"
    tokens = "".join(f"{n}.png#{at}\t{caption}\n" for n in NUMBERS for at, caption in enumerate(captions(n)))
    save(text / "Flickr8k.token.txt", tokens)
    save(text / "Flickr8k.lemma.token.txt", tokens.replace("dog", "lemma"))
    save(text / "CrowdFlowerAnnotations.txt", "0.png\t1.png#2\t0.0\t0\t3\n")
    save(text / "readme.txt", "Please cite us.")
    for split, name in zip(SPLITS, ("train", "dev", "test")):
        save(text / f"Flickr_8k.{name}Images.txt", "".join(f"{n}.png\n" for n in SPLITS[split]))


def coco(root):
    for split, numbers in SPLITS.items():
        images(root / f"{split}2017", numbers)
        listed = [{"id": 100 - n, "file_name": f"{n}.png"} for n in numbers]
        said = [{"id": n, "image_id": 100 - n, "caption": text} for n in numbers for text in captions(n)]
        save(root / "annotations" / f"captions_{split}2017.json", json.dumps({"images": listed, "annotations": said}))
        save(root / "annotations" / f"instances_{split}2017.json", "{}")


def karpathy(root):
    images(root / "images" / "val2014")
    listed = [
        {
            "filepath": "val2014",
            "filename": f"{n}.png",
            "split": "restval" if n == 0 else split,
            "sentences": [{"tokens": ["a"], "raw": text} for text in captions(n)],
        }
        for split, numbers in SPLITS.items()
        for n in numbers
    ]
    save(root / "dataset_coco.json", json.dumps({"images": listed, "dataset": "coco"}))


def imagefolder(root):
    for split, name in zip(SPLITS, ("train", "validation", "test")):
        # Every split has a 0.png of its own.
        for at, n in enumerate(SPLITS[split]):
            save_picture(root / name / f"{at}.png", n)
        rows = [{"file_name": f"{at}.png", "what_we_see": t} for at, n in enumerate(SPLITS[split]) for t in captions(n)]
        save(root / name / "metadata.jsonl", as_lines(rows))


def sidecars(root):
    for split, numbers in SPLITS.items():
        images(root / split, numbers)
        for n in numbers:
            save(root / split / f"{n}{('.txt', '.caption', '.png.txt')[n % 3]}", "\r\n".join(captions(n)), "utf-8-sig")


def shards(root):
    for split, numbers in SPLITS.items():
        for at in range(2):
            members = [(f"./a.b/{n}.png", png(n)) for n in numbers] + [("._0.png", b"junk")]
            members += [(f"./a.b/{n}.txt", captions(n)[at].encode()) for n in numbers]
            members += [(f"./a.b/{n}.json", b'{"caption": "not this one"}') for n in numbers]
            write_tar(root / f"{split}-00{at}.tar{'.gz' * at}", members)


def workbook(root):
    import openpyxl

    images(root)
    book = openpyxl.Workbook()
    for split, numbers in SPLITS.items():
        sheet = book.create_sheet(split)
        for row in [("Photo", "Caption 1", "Caption 2"), *((f"{n}.png", *captions(n)) for n in numbers)]:
            sheet.append(row)
    book.save(root / "photos.xlsx")


def hub_splits(labelled=False):
    import datasets

    text = datasets.ClassLabel(names=["even", "odd"]) if labelled else datasets.Sequence(datasets.Value("string"))
    name = "label" if labelled else "caption"
    return datasets.DatasetDict(
        {
            "validation" if split == "val" else split: datasets.Dataset.from_dict(
                {
                    "image": [{"bytes": png(n), "path": None} for n in numbers],
                    name: [n % 2 if labelled else captions(n) for n in numbers],
                },
                datasets.Features({"image": datasets.Image(), name: text}),
            )
            for split, numbers in SPLITS.items()
        }
    )


def saved_to_disk(root):
    hub_splits().save_to_disk(root)


def parquet(root):
    (root / "data").mkdir()
    for split, rows in hub_splits().items():
        rows.to_parquet(root / "data" / f"{split}-00000-of-00001.parquet")


def seen(records, role="caption"):
    return sorted((SEED_OF[open_image(record.image).tobytes()], getattr(record, role)) for record in records)


def expected(numbers):
    return sorted((n, text) for n in numbers for text in captions(n))


@pytest.mark.parametrize(
    "write",
    [
        *(tables_named_after_splits, split_column, flickr_original, coco, karpathy, imagefolder, sidecars, shards),
        *(workbook, saved_to_disk, parquet),
    ],
)
def test_every_layout_gives_the_same_records_and_splits(tmp_path, write):
    write(tmp_path)
    data = checked(tmp_path)
    assert data.kind == "captions"
    assert not data.report.skipped
    assert "Left out" not in warnings_of(data)
    for split, numbers in SPLITS.items():
        assert seen(getattr(data, split)) == expected(numbers)


@pytest.mark.parametrize(
    "write, file, numbers",
    [
        (flickr_original, "Flickr8k_text/Flickr8k.token.txt", SPLITS["val"]),
        (karpathy, "dataset_coco.json", SPLITS["val"]),
    ],
)
def test_a_file_of_a_layout_brings_its_splits(tmp_path, write, file, numbers):
    write(tmp_path)
    assert seen(checked(tmp_path / file).val) == expected(numbers)


def test_flickr_images_without_a_file_or_a_split_are_reported(tmp_path):
    flickr_original(tmp_path)
    save_picture(tmp_path / "Flickr8k_Dataset" / "Flicker8k_Dataset" / "9.png", 9)
    with open(tmp_path / "Flickr8k_text" / "Flickr8k.token.txt", "a") as file:
        file.write("9.png#0\tin no list\n0.png.1#0\thas no file\n")
    data = checked(tmp_path)
    assert [row.line for row in data.report.skipped] == [14]
    assert "no split list: 1 image" in warnings_of(data)


def test_kaggles_flickr_is_a_csv_called_txt(tmp_path):
    images(tmp_path / "Images")
    save(tmp_path / "captions.txt", table(NUMBERS))
    assert seen(read_records(tmp_path)) == seen(read_records(tmp_path / "captions.txt")) == expected(NUMBERS)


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
    assert 'If one of "diagnosis" is' in warnings_of(checked(save(tmp_path / "a.csv", "image,diagnosis\n0.png,flu\n")))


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


def test_different_tables_in_a_folder_are_the_users_choice(tmp_path):
    for name in ("old.csv", "new.csv"):
        save(tmp_path / name, "input,target\na,b\n")
    with pytest.raises(InputError, match=r'several tables: "new\.csv", "old\.csv"'):
        read_records(tmp_path)


def test_stored_class_numbers_become_names(tmp_path):
    hub_splits(labelled=True)["train"].save_to_disk(tmp_path, num_shards=2)
    assert seen(read_records(tmp_path), "label") == [(0, "even"), (1, "odd"), (2, "even")]


def test_token_ids_stay_lists(tmp_path):
    import datasets

    rows = {"input_ids": [[n, 1] for n in range(5)], "labels": [[7, 1, -100]] * 4 + [[-100]]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path)
    data = checked(tmp_path, max_bad_share=0.5)
    assert [record.as_json() for record in data.rows] == [
        {"input_ids": [n, 1], "labels": [7, 1, -100]} for n in range(4)
    ]
    assert (len(data.train), len(data.val), [row.line for row in data.report.skipped]) == (3, 1, [5])


def test_an_archive_writes_only_into_the_cache(tmp_path):
    members = [("../../up.png", png(0)), (f"{tmp_path}/absolute.png", png(1))]
    path = write_tar(tmp_path / "in" / "a.tar", members)
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(path)
        archive.addfile(link)
    records = read_records(path)
    assert [Path(record.image).is_relative_to(cache_root()) for record in records] == [True, True]
    assert [found for found in tmp_path.rglob("*") if found.is_file()] == [path]


def test_a_missing_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MachineError, match=r'pip install "\.\[tables\]"'):
        read_records(save(tmp_path / "a.parquet", "PAR1"))


def test_one_image_is_data_too(tmp_path):
    assert rows_of(save_picture(tmp_path / "a.png", 0)) == [{"image": str(tmp_path / "a.png")}]


def labelled_rows(numbers, *more):
    return [(f"{n}.png", "ab"[n % 2], *more) for n in numbers]


def test_a_broken_training_table_is_not_replaced_by_the_validation_table(tmp_path):
    images(tmp_path / "images")
    save(tmp_path / "train.csv", as_csv([("image", "caption"), ("0.png", "Рыжая собака бежит по траве")]), "cp1251")
    save(tmp_path / "val.csv", table([3, 4, 5]))
    with pytest.raises(InputError, match=r"train\.csv"):
        checked(tmp_path)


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


def test_each_split_of_one_table_finds_its_own_folder(tmp_path):
    rows = [("file_name", "label", "split")]
    for split, first in (("train", 0), ("val", 3)):
        for at in range(3):
            save_picture(tmp_path / split / f"{at}.png", first + at)
        rows += labelled_rows(range(3), split)
    data = checked(save(tmp_path / "labels.csv", as_csv(rows)))
    assert [Path(record.image).parent.name for record in (*data.train, *data.val)] == ["train"] * 3 + ["val"] * 3


@pytest.mark.parametrize("other", ["unlabeled/a.png", "holdout/cat/a.png"])
def test_classes_under_train_are_found_beside_another_folder(tmp_path, other):
    for n, name in enumerate(["train/cat/a.png", "train/cat/b.png", "train/dog/a.png", "train/dog/b.png", other]):
        save_picture(tmp_path / name, n)
    data = checked(tmp_path)
    assert {record.label for record in (*data.train, *data.val)} == {"cat", "dog"}
    assert "belong to no split" in warnings_of(data)


def test_a_table_is_not_taken_for_a_licence(tmp_path):
    images(tmp_path)
    save(tmp_path / "license_plates.csv", table(NUMBERS))
    save(tmp_path / "LICENSE.txt", "Do as you like, within reason")
    assert checked(tmp_path).kind == "captions"


def test_a_few_remarks_beside_labels_are_no_captions(tmp_path):
    images(tmp_path)
    rows = [("image", "label", "comment"), *labelled_rows([0], "a bit dark"), *labelled_rows(range(1, 6), "")]
    assert checked(save(tmp_path / "a.csv", as_csv(rows))).kind == "images"
