"""Well-known layouts of data sets, and which of a folder's files hold the rows."""

import io
import json
import sys
import tarfile
from pathlib import Path

import pytest

from burnish.errors import InputError, MachineError
from burnish.files import cache_root
from burnish.readers import read_records
from tests.readers.drawn import as_csv, as_lines, checked, picture, rows_of, save, save_picture, warnings_of
from tests.readers.numbered import NUMBERS, captions, expected, images, seen, table

SPLITS = {"train": [0, 1, 2], "val": [3, 4], "test": [5]}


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


def test_a_broken_training_table_is_not_replaced_by_the_validation_table(tmp_path):
    images(tmp_path / "images")
    save(tmp_path / "train.csv", as_csv([("image", "caption"), ("0.png", "Рыжая собака бежит по траве")]), "cp1251")
    save(tmp_path / "val.csv", table([3, 4, 5]))
    with pytest.raises(InputError, match=r"train\.csv"):
        checked(tmp_path)


def test_a_table_is_not_taken_for_a_licence(tmp_path):
    images(tmp_path)
    save(tmp_path / "license_plates.csv", table(NUMBERS))
    save(tmp_path / "LICENSE.txt", "Do as you like, within reason")
    assert checked(tmp_path).kind == "captions"
