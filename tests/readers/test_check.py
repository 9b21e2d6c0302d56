import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers import check_data, image_digests, survey
from burnish.readers.holdout import choose_held_out
from tests.readers.drawn import as_csv, checked, save, save_picture, warnings_of


def pairs(path, numbers):
    return save(path, as_csv([("input", "target", "Patient ID"), *((f"in {n}", f"out {n}", n // 4) for n in numbers)]))


def photos(folder, numbers):
    for n in numbers:
        save_picture(folder / f"{n}.png", n)
    return folder


def test_bad_images_are_named_and_skipped_up_to_a_share(tmp_path):
    photos(tmp_path, range(47))
    whole = save_picture(tmp_path / "half.jpg", 99, (300, 300)).read_bytes()
    for name, content in (("half.jpg", whole[: len(whole) // 2]), ("empty.png", b""), ("text.jpg", b"hello")):
        save(tmp_path / name, content)
    data = checked(tmp_path)
    assert (len(data.train), len(data.val), data.report.refusals) == (42, 5, [])
    causes = ["empty.png: the file is an empty", "half.jpg: the file is damaged", "text.jpg: the file is not an image"]
    assert all(cause in str(data.report) for cause in causes)
    assert "3 of the 50 training rows are bad, and --strict" in checked(tmp_path, strict=True).report.refusals[0]
    assert "allows 5%" in checked(tmp_path, max_bad_share=0.05).report.refusals[0]


def test_the_same_picture_under_another_name_and_format_leaves_training(tmp_path):
    photos(tmp_path / "train", range(4))
    save_picture(tmp_path / "val" / "other.bmp", 2)
    save_picture(tmp_path / "val" / "0.png", 9)
    save_picture(tmp_path / "test" / "other.png", 3)
    data = checked(tmp_path)
    assert [record.image for record in data.train] == [str(tmp_path / "train" / f"{n}.png") for n in (0, 1)]
    assert (len(data.val), len(data.test)) == (2, 1)
    assert "2.png and " in warnings_of(data)
    assert len(checked(tmp_path, keep_overlap=True).train) == 4


def test_the_same_input_leaves_training_unless_all_of_it_would(tmp_path):
    train = pairs(tmp_path / "a.csv", range(6))
    data = checked(train, val=pairs(tmp_path / "b.csv", range(4, 9)))
    assert [record.input for record in data.train] == [f"in {n}" for n in range(4)]
    assert "a.csv, line 6 and " in warnings_of(data)
    data = checked(train, val=train)
    assert (len(data.train), data.report.refusals) == (6, [])
    assert "NOTHING about new data" in warnings_of(data)


def test_shared_captions_and_duplicates_are_reported_and_kept(tmp_path):
    photos(tmp_path, range(3))
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")
    save(tmp_path / "train.csv", "image,caption\n0.png,A dog\n0.png,A dog\n1.png,A cat\ncopy.png,A kitten\n")
    save(tmp_path / "val.csv", "image,caption\n2.png,A dog\n")
    data = checked(tmp_path)
    assert len(data.train) == 4
    for finding in ("train.csv, line 3 repeats line 2", "copy.png shows the same as", "same caption is in both"):
        assert finding in warnings_of(data)


def test_the_hold_out_keeps_an_images_captions_together(tmp_path):
    photos(tmp_path, range(20))
    path = save(
        tmp_path / "a.csv", as_csv([("image", "caption"), *((f"{n % 20}.png", f"text {n}") for n in range(60))])
    )
    data = checked(path)
    assert (len(data.train), len(data.val)) == (54, 6)
    assert not {record.image for record in data.train} & {record.image for record in data.val}


def test_the_hold_out_follows_the_seed_and_not_the_order(tmp_path):
    def held(numbers, seed):
        return {record.input for record in checked(pairs(tmp_path / "a.csv", numbers), seed).val}

    assert held(range(100), 0) == held(range(99, -1, -1), 0) != held(range(100), 1)


def test_a_group_stays_on_one_side(tmp_path):
    path = pairs(tmp_path / "a.csv", range(80))
    assert "--data.group_column 'Patient ID'" in warnings_of(checked(path))
    data = checked(path, group_column="patient_id")
    assert sorted(Counter(record.extra["Patient ID"] for record in data.val).values()) == [4, 4]
    with pytest.raises(InputError, match='no column "ward"'):
        checked(path, group_column="ward")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(0.01, 0.99), st.integers(0, 9), st.booleans())
def test_any_hold_out_leaves_both_sides_something(class_sizes, share, seed, by_class):
    rows = [(f"{label}-{n}", str(label)) for label, size in enumerate(class_sizes) for n in range(size)]
    groups, labels = zip(*rows)
    held = choose_held_out(groups, labels if by_class else None, share, seed)
    assert held <= set(groups)
    if len(rows) >= 3:
        assert 1 <= len(held) <= len(rows) - 2
    if by_class and max(class_sizes) > 1:
        assert {label for group, label in rows if group not in held} == set(labels)


@pytest.mark.parametrize("count, refused", [(1, True), (2, True), (3, False), (5, False)])
def test_only_too_few_to_split_is_refused(tmp_path, count, refused):
    data = checked(pairs(tmp_path / "a.csv", range(count)))
    assert bool(data.report.refusals) == refused
    assert refused or "too small to learn" in warnings_of(data)


def test_the_report_counts_sizes_lengths_and_classes(tmp_path):
    for n in range(12):
        save_picture(tmp_path / f"{n}.png", n, (1 + n, 20))
    rows = [(f"{n}.png", "x" * (n + 1), "Cat" if n == 0 else "cat") for n in range(11)]
    train = save(tmp_path / "a.csv", as_csv([("image", "caption", "label"), *rows]))
    data = checked(train, val=save(tmp_path / "b.csv", "image,caption,label\n11.png,y,dog\n"))
    assert data.report.as_json()["splits"]["train"] == {
        "rows": 11,
        "images": 11,
        "width": {"min": 1, "median": 6, "max": 11},
        "height": {"min": 20, "median": 20, "max": 20},
        "characters": {"caption": {"min": 1, "median": 6, "max": 11}},
        "classes": {"cat": 10, "Cat": 1},
    }
    for finding in ("unbalanced", "only in case", 'missing from training: "dog"', "under 16 pixels in 12 images"):
        assert finding in warnings_of(data)


def test_given_splits_take_the_place_of_the_datas_own(tmp_path):
    for name, numbers in (("train", range(4)), ("val", [4]), ("test", [5])):
        pairs(tmp_path / "own" / f"{name}.csv", numbers)
    data = checked(tmp_path / "own", val=pairs(tmp_path / "other.csv", [6]))
    assert [[record.input for record in side] for side in (data.val, data.test)] == [["in 6"], ["in 5"]]
    whole = check_data(DataSettings(path=str(tmp_path / "own")), 0, split=False)
    assert (len(whole.train), len(whole.val), len(whole.test), whole.report.refusals) == (4, 0, 1, [])
    with pytest.raises(InputError, match="holds images, and the rest holds pairs"):
        checked(tmp_path / "own", val=photos(tmp_path / "photos", [0]))


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    before = checked(photos(tmp_path / "a", range(5))).fingerprint
    (tmp_path / "a").rename(tmp_path / "b")
    assert checked(tmp_path / "b").fingerprint == before
    save_picture(tmp_path / "b" / "0.png", 99)
    assert checked(tmp_path / "b").fingerprint != before


def test_a_second_check_opens_only_what_changed(tmp_path, monkeypatch):
    first = checked(photos(tmp_path, range(5)))
    opened, decode = [], survey.decode_to_check
    monkeypatch.setattr(survey, "decode_to_check", lambda path, *how: opened.append(path) or decode(path, *how))
    assert image_digests(list(first.digests)) == list(first.digests.values())
    broken = str(save(tmp_path / "3.png", "no longer an image"))
    assert [row.file for row in checked(tmp_path).report.skipped] == opened == [broken]
    with pytest.raises(InputError, match=r"3\.png is not an image"):
        image_digests([broken])


@pytest.mark.parametrize("damaged", ["cache", "cache/burnish/checks/images-4-2.sqlite"])
def test_a_cache_that_cannot_be_used_is_no_error(tmp_path, monkeypatch, damaged):
    save(tmp_path / damaged, "neither a folder nor a database" * 10)
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    assert len(checked(photos(tmp_path / "photos", range(3))).rows) == 3
    assert (tmp_path / damaged).exists() == (damaged == "cache")  # a broken database goes, to be made again


def test_a_damaged_fact_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    first = checked(photos(tmp_path / "photos", range(3)))
    (database,) = (tmp_path / "cache" / "burnish" / "checks").glob("*.sqlite")
    digest = next(iter(first.digests.values())).encode()
    assert digest in database.read_bytes()
    database.write_bytes(database.read_bytes().replace(digest, digest[::-1]))
    assert checked(tmp_path / "photos").digests == first.digests


@pytest.mark.parametrize(
    "name, kind, train, val", [("spider", "pairs", 7000, 1034), ("vqa_rad", "questions", 2831, 684)]
)
def test_real_data(shared_data, name, kind, train, val):
    data = checked(shared_data / name)
    assert (data.kind, len(data.train), len(data.val), data.report.skipped) == (kind, train, val, [])
