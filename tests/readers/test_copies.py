import io
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

import burnish
from burnish.api.evaluate import _to_learn_from
from burnish.config.shared import DataSettings
from burnish.readers import check_data, copies
from burnish.readers.crops import find_cropped_copies
from tests.readers.drawn import checked, warnings_of
from tests.readers.streams import write_shards


def photo(seed, side=96):
    return Image.frombytes("RGB", (12, 12), random.Random(seed).randbytes(432)).resize((side, side))


def write(folder, images, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        image.save(folder / name, **options)
    return [str(folder / name) for name in images]


def photos(folder, seeds):
    return write(folder, {f"{seed}.png": photo(seed) for seed in seeds})


def stems(records):
    return {record.image.replace("\\", "/").rpartition("/")[2].partition(".")[0] for record in records}


@pytest.fixture
def three_copies(tmp_path):
    photos(tmp_path / "train", range(6))
    photos(tmp_path / "val", (10, 11))
    brighter = ImageEnhance.Brightness(photo(2)).enhance(1.15)
    write(tmp_path / "val", {"small.png": photo(0).resize((50, 40)), "bright.png": brighter})
    write(tmp_path / "val", {"coarse.jpg": photo(1)}, quality=60)
    return tmp_path


def test_altered_copies_are_left_out_of_training_and_counted(three_copies):
    data = checked(three_copies, strict=True)
    assert stems(data.train) == {"3", "4", "5"} and len(data.val) == 5 and not data.report.refusals
    assert "copy of 3 training images (3 rows)" in warnings_of(data) and "small.png" in warnings_of(data)


@pytest.mark.parametrize(("settings", "warns"), [({"keep_overlap": True}, True), ({"reading": 1}, False)])
def test_copies_stay_on_request_and_in_old_runs(three_copies, settings, warns):
    data = checked(three_copies, **settings)
    assert len(data.train) == 6 and ("brightened copy" in warnings_of(data)) == warns


def test_a_hold_out_has_no_copy_in_training(tmp_path):
    photos(tmp_path, range(12))
    write(tmp_path, {f"{seed}.small.jpg": photo(seed).resize((64, 64)) for seed in range(12)})
    data = checked(tmp_path, val_share=0.25)
    assert not stems(data.train) & stems(data.val) and len(stems(data.train) | stems(data.val)) == 12


def test_copies_never_cause_a_refusal(tmp_path):
    photos(tmp_path / "train", range(3))
    write(tmp_path / "val", {f"{seed}.jpg": photo(seed) for seed in range(3)})
    data = checked(tmp_path)
    assert len(data.train) == 3 and not data.report.refusals and "NOTHING" in warnings_of(data)


def drawing(shape="ellipse", colour="red", ground=(10, 10, 10), left=8):
    image = Image.new("RGB", (48, 48), ground)
    getattr(ImageDraw.Draw(image), shape)((left, 12, left + 14, 26), fill=colour)
    return image


@pytest.mark.parametrize("ending", ["png", "jpg"])
def test_similar_and_flat_images_are_no_copies(tmp_path, ending):
    marked = photo(0)
    ImageDraw.Draw(marked).rectangle((40, 40, 45, 45), fill="white")
    similar = [drawing("rectangle"), drawing(colour="green"), drawing(ground=(10, 10, 40)), drawing(left=9), marked]
    similar.append(Image.new("RGB", (48, 48), (92, 92, 92)))
    write(tmp_path / "train", {f"{at}.{ending}": image for at, image in enumerate(similar)})
    held = [drawing(), photo(0), Image.new("RGB", (48, 48), (90, 90, 90))]
    write(tmp_path / "val", {f"{at}.{ending}": image for at, image in enumerate(held)})
    assert stems(checked(tmp_path).train) == set("012345")


def test_close_pairs_in_blocks_are_those_of_a_plain_loop(monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK", 50)
    queries, bank = np.random.default_rng(0).normal(size=(2, 17, 5))
    expected = [
        (row, column)
        for row, query in enumerate(queries)
        for column in sorted(range(17), key=lambda column: -query @ bank[column])[:2]
        if query @ bank[column] >= 3
    ]
    assert expected and [pair[:2] for pair in copies.close_pairs(queries, bank, 3, 2)] == expected


def test_crops_are_found_wherever_they_lie(tmp_path):
    boxes = [(5, 5, 91, 91), (0, 0, 96, 84), (13, 3, 93, 83)]
    crops = {f"crop{seed}.jpg": photo(seed).crop(box).resize((64, 64)) for seed, box in enumerate(boxes)}
    assert sorted(find_cropped_copies(photos(tmp_path, range(8)) + write(tmp_path, crops))) == [(0, 8), (1, 9), (2, 10)]


def test_a_faint_image_is_found_after_compression_has_taken_its_edges(tmp_path):
    def water(seed):
        swell = np.asarray(photo(seed, 64).convert("L"))[..., None] / 24
        return Image.fromarray((swell + np.array([30, 60, 80])).astype(np.uint8))

    paths = write(tmp_path / "train", {f"{seed}.png": water(seed) for seed in range(12)})
    again = {f"{seed}.jpg": water(seed) for seed in range(3)}
    write(tmp_path / "val", again, quality=60)
    assert stems(checked(tmp_path).train) == set(map(str, range(3, 12)))
    paths += write(tmp_path / "coarser", again, quality=30)
    assert {tuple(sorted(pair)) for pair in find_cropped_copies(paths)} == {(0, 12), (1, 13), (2, 14)}


def test_a_recompressed_photo_is_a_copy_though_both_are_arrays(tmp_path):
    [coarse] = write(tmp_path, {"coarse.jpg": photo(2)}, quality=60)
    rows = [{"image": np.asarray(photo(seed))} for seed in range(6)]
    report = burnish.check(rows, val=[{"image": np.asarray(Image.open(coarse))}])
    assert "in val, row 1 (index 0) of the image in list, row 3 (index 2). They are left out" in str(report)


def test_a_copy_that_is_found_in_a_streams_sample_leaves_the_stream(tmp_path):
    def stored(image):
        image.save(content := io.BytesIO(), "PNG")
        return content.getvalue(), "a"

    write_shards(tmp_path, [stored(photo(seed)) for seed in range(8)])
    write_shards(tmp_path, [stored(photo(3).resize((60, 60)))], name="val")
    stream = checked(tmp_path, stream=True).stream
    assert len(stream) == 7 and stored(photo(3))[0] not in [stream[at].content for at in range(7)]


def test_no_copy_votes_for_an_image_that_is_scored(three_copies):
    data = check_data(DataSettings(path=str(three_copies)), 0, split=False)
    assert len(data.train) == 6 and stems(_to_learn_from(data, data)) == {"3", "4", "5"}
