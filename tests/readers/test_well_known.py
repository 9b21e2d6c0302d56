"""Layouts as public data sets and tools have them, and those that fit two readings."""

import os

import pytest

from burnish.errors import InputError
from tests.readers.drawn import checked
from tests.readers.well_known import LAYOUTS
from tests.readers.well_known.making import MASK, asked, each, lines, said, shard, write


def as_seen(record, split, root, wanted):
    seen = {role: getattr(record, role, split) for role in wanted}
    for role in seen.keys() & {"image", "mask"}:
        seen[role] = seen[role] and (wanted[role] is True or os.path.relpath(seen[role], root).replace(os.sep, "/"))
    return seen


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_records_and_names_what_it_does_not_use(tmp_path, name):
    layout = LAYOUTS[name]()
    data = checked(write(tmp_path, layout.files) / layout.data, strict=True, **layout.settings)
    held = {id(record) for record in data.val}
    seen = [as_seen(r, "val" if id(r) in held else "train", tmp_path, layout.records[0]) for r in data.rows]
    assert sorted(seen, key=repr) == sorted(layout.records, key=repr)
    unused = data.report.ledger.warnings()
    assert len(unused) == len(layout.unused)
    assert all(name in "\n".join(unused) for name in layout.unused)
    assert layout.said in str(data.report)
    assert bool(data.report.refusals) == bool(unused)


@pytest.mark.parametrize(
    "files, names",
    [
        (each("images/{n}.png") | each("masks/{n}.png", MASK) | each("gt/{n}.png", MASK), ['"masks"', '"gt"']),
        ({"a.en": lines(asked), "a.de": lines(said)}, ["a.en", "a.de", "--data.input_column"]),
        ({"a.src": lines(asked), "a.tgt": lines(said) + "one more\n"}, ["a.src", "a.tgt", "line 9"]),
        (
            each("{n}.png") | {"labels.csv": "file,pet,size class,coat\n" + lines("{n}.png,{animal},a,{split}x")},
            ['"pet"', '"coat"', "--data.label_column"],
        ),
        (
            each("{n}.png") | each("captions_v{n}.csv", "image,caption\n1.png,a\n", [1, 2]),
            ["captions_v1.csv", "captions_v2.csv"],
        ),
        (
            each("left_images/{n}.png")
            | each("right_images/{n}.png")
            | {"a.csv": "image,label\n" + lines("{n}.png,a")},
            ["left_images", "right_images"],
        ),
        ({"a.src": lines(asked), "a.ref0": lines(said), "a.ref1": lines(said)}, ["a.ref0", "a.ref1"]),
        (each("fold{n}/train.csv", "input,target\na,b\n", [1, 2]), ["fold1/train.csv", "fold2/train.csv"]),
        ({"a.txt": lines("Go {n}.\tGeh nach Haus {n}.\tThe licence is CC-BY.")}, ["column 1", "column 3"]),
        ({"a.csv": "emotion,pixels\n" + lines("1,70 80 {n}")}, ["emotion", "pixels"]),
        ({"a.tar": shard(each("{n}.jpg") | each("{n}.en.txt", said) | each("{n}.de.txt", said))}, ["en.txt", "de.txt"]),
        ({"a.tar": shard(each("{n}.input.png") | each("{n}.output.png"))}, ["input.png", "output.png"]),
        ({"a.tar": shard(each("{n}.left.jpg") | each("{n}.right.jpg"))}, ["left.jpg", "right.jpg"]),
    ],
)
def test_where_two_readings_fit_both_are_named(tmp_path, files, names):
    with pytest.raises(InputError) as refusal:
        checked(write(tmp_path, files))
    assert all(name in str(refusal.value) for name in names)
