import json
import random

import pytest
import torch
from PIL import Image, ImageOps

import burnish
from burnish.api.deep.captions import caption_mismatches
from burnish.api.deep.inspection import _without_loops
from burnish.cli import main
from burnish.errors import InputError
from burnish.inference.encoder import EmbeddingPass
from tests.models.vit.small import small_vit
from tests.readers.drawn import as_lines, save

TINTS = {"red": (200, 40, 40), "<b>green</b>": (40, 200, 40), "blue": (40, 40, 200)}
NAMES = list(TINTS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "flat.pt"
    torch.save(small_vit(patch_size=8, pos_embed_grid=4).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Sixty in three tints, and a cropped copy of the first."""
    folder = tmp_path_factory.mktemp("photos")
    for number in range(60):
        pattern = Image.frombytes("L", (12, 12), random.Random(number).randbytes(144)).resize((64, 64))
        ImageOps.colorize(pattern, "black", TINTS[NAMES[number % 3]]).save(folder / f"{number}.png")
    with Image.open(folder / "0.png") as first:
        first.crop((3, 3, 61, 61)).save(folder / "60.png")
    return folder


def table(folder, photos, labels):
    rows = ({"image": str(photos / f"{number}.png"), "label": label} for number, label in enumerate(labels))
    return save(folder / "rows.jsonl", as_lines(rows))


def test_findings_come_as_rows_and_on_a_page(tmp_path, photos, model, capsys, monkeypatch):
    labels = [NAMES[number % 3] for number in range(61)]
    labels[7] = "blue"
    data, page = table(tmp_path, photos, labels), tmp_path / "found.html"
    assert main(["check", str(data), "--deep", "--model", str(model), "--out", str(page), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["deep"]
    assert [(row["line"], row["suggested"]) for row in found["wrong_labels"]] == [(8, NAMES[1])]
    copies = [{row["image"], row["other"]["image"]} for row in found["near_duplicates"] if row["kind"] == "copy"]
    assert copies == [{str(photos / "0.png"), str(photos / "60.png")}]
    assert found["image_size"] == 64 and found["mismatched_captions"] is None
    assert "data:image/jpeg" in page.read_text() and "&lt;b&gt;green" in page.read_text()
    assert "<b>green" not in page.read_text() and sorted(tmp_path.iterdir()) == [page, data]

    monkeypatch.setattr(EmbeddingPass, "batches", lambda *_: pytest.fail("the images were embedded again"))
    assert "Probably wrong labels: 1\n" in str(burnish.check(data, deep=True, model=model))


def test_several_labels_an_image(tmp_path, photos, model):
    labels = [[["warm"], [], ["cold", "dark"]][number % 3] for number in range(61)]
    labels[2], labels[4] = ["cold"], ["rare"]
    found = burnish.check(table(tmp_path, photos, labels), deep=True, model=model).deep
    assert [(row["line"], row["suggested"]) for row in found.wrong_labels] == [(3, ["cold", "dark"])]
    assert found.not_judged == ['The labels of 1 class with under 5 images: "rare".']


def test_labels_that_the_images_do_not_explain_are_not_called_wrong(tmp_path, photos, model):
    labels = [f"class {number // 6}" for number in range(60)]
    found = burnish.check(table(tmp_path, photos, labels), deep=True, model=model).deep
    assert not found.wrong_labels and "gets wrong half of the time" in found.not_judged[0]


def test_what_cannot_be_done_is_said(tmp_path, photos):
    texts = save(tmp_path / "texts.jsonl", as_lines({"input": f"in {n}", "target": f"out {n}"} for n in range(9)))
    assert "Not judged. Anything" in str(burnish.check(texts, deep=True, out=tmp_path / "texts.html"))
    with pytest.raises(InputError, match="Add --deep"):
        burnish.check(texts, out=tmp_path / "texts.html")
    with pytest.raises(InputError, match="is an input"):
        burnish.check(photos, deep=True, out=photos / "3.png")


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("each", [1, 3])
def test_swapped_captions_stand_out(each, is_aligned):
    torch.manual_seed(0)
    images, owners = torch.randn(150, 32), torch.arange(150).repeat_interleave(each)
    images[11] = -images[10]  # between like images, a swap would be no mistake
    texts = images[owners] + 0.3 * torch.randn(len(owners), 32)
    texts = texts if is_aligned else texts @ torch.linalg.qr(torch.randn(32, 32)).Q
    swapped = [0, 100, *range(10 * each, 12 * each)]  # two single captions, and all those of two images
    texts[swapped] = texts[[100, 0, *reversed(swapped[2:])]]
    chances, _ = caption_mismatches(images, texts, owners, is_aligned=is_aligned)
    assert (chances > 0.5).nonzero()[:, 0].tolist() == sorted(swapped)


def test_a_group_of_copies_is_listed_without_repeats():
    pairs = [(0, 1, "a"), (1, 0, "b"), (2, 3, "c"), (3, 1, "d"), (0, 2, "e"), (4, 0, "f")]
    assert [pair[2] for pair in _without_loops(pairs)] == ["a", "c", "d", "f"]
