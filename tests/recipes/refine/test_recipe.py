import csv

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers import AutoImageProcessor, AutoModel

import burnish
from burnish.config.resolve import resolve
from burnish.errors import InputError
from burnish.recipes.refine.views import ShiftedPicture
from tests.models.vit.small import small_vit
from tests.recipes.refine.tiny import write_data

REAL_TWINS = {"data.twin_column": "tile_id"}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "flat.pt"
    torch.save(
        small_vit(patch_size=8, pos_embed_grid=4, n_storage_tokens=2, pos_embed_antialias=True).state_dict(), path
    )
    return path


@pytest.fixture(scope="module")
def rescans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescans")
    return [write_data(folder / str(seed), things=n, rescanned=True, seed=seed) for seed, n in enumerate((90, 30))]


def refine(data, out, settings=None, **options):
    return burnish.train(data, out, recipe="refine", preset="tiny", settings=settings, **options)


@pytest.fixture(scope="module")
def run(backbone, rescans, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    return refine(rescans[0], out, {**REAL_TWINS, "head.hidden": 64}, val=rescans[1], model=backbone, max_steps=150)


def rows_of(table):
    with open(table, newline="") as file:
        return [{**row, "image": str(table.parent / row["image"])} for row in csv.DictReader(file)]


def test_the_head_learns_to_ignore_the_site(run):
    before, after = run.summary["before"], run.summary["after"]
    shifted = {f"{name}_top1{kind}" for name, kind in (("twin", "_unseen"), ("knn", "_shifted"), ("knn", "_unseen"))}
    assert set(after) == {"twin_top1", "knn_top1", "robustness_index", *shifted}
    assert run.summary["verdict"] == "better"
    assert run.summary["last"]["twin_top1"] > before["twin_top1"]
    assert after["robustness_index"] > before["robustness_index"]
    assert "60 real twins" in run.summary["notes"][0]
    assert "Confusion matrix" in (run.path / "report.html").read_text(encoding="utf-8")


def test_the_backbone_stays_as_it_was(run, backbone):
    released = load_file(run.path / "release/model.safetensors")
    for name, tensor in torch.load(backbone, weights_only=True).items():
        assert torch.equal(released[f"backbone.{name}"], tensor)
    assert released["head.Q"].any()


def test_the_release_gives_burnishs_views_and_the_runs_robustness(run, rescans):
    rows, release = rows_of(rescans[1]), run.path / "release"
    paths = [row["image"] for row in rows]
    pixels = AutoImageProcessor.from_pretrained(release, trust_remote_code=True)(
        images=[Image.open(path) for path in paths], return_tensors="pt"
    ).pixel_values
    model, loaded = AutoModel.from_pretrained(release, trust_remote_code=True), burnish.load(release, precision="fp32")
    with torch.no_grad():
        views = {view: model.encode(pixels, view) for view in ("cls", "cls_mean")}
        torch.testing.assert_close(model(pixel_values=pixels).pooler_output, views["cls"], atol=1e-4, rtol=0)
    for view, expected in views.items():
        np.testing.assert_allclose(loaded.embed(paths, view), expected, atol=1e-4)
    assert views["cls_mean"].shape == (90, 64)
    with pytest.raises(ValueError, match="Choose cls or cls_mean"):
        model.encode(pixels, "mean")

    by_class = by_site = 0
    for row, cosines in zip(rows, normalize(views["cls"]) @ normalize(views["cls"]).T):
        others = [rows[at] for at in cosines.argsort(descending=True) if rows[at]["Tile ID"] != row["Tile ID"]][:11]
        by_class += sum(other["label"] == row["label"] and other["Site"] != row["Site"] for other in others)
        by_site += sum(other["label"] != row["label"] and other["Site"] == row["Site"] for other in others)
    assert run.summary["after"]["robustness_index"] == pytest.approx(100 * by_class / (by_class + by_site), abs=0.5)


def test_eval_repeats_the_runs_metrics_and_search_finds_a_twin(run, rescans):
    found = burnish.evaluate(run.path, rescans[1], train=rescans[0], settings={**REAL_TWINS, "train.precision": "fp32"})
    assert found == pytest.approx(run.summary["after"], abs=0.01)
    query = rows_of(rescans[1])[0]["image"]
    [best] = burnish.load(run.path, precision="fp32").search(rescans[1], query, top=1)
    assert best["path"].endswith("0-north.png") and best["score"] == pytest.approx(1, abs=1e-3)


def test_training_continues_from_a_released_head(run, rescans, tmp_path):
    again = refine(rescans[0], tmp_path / "run", REAL_TWINS, val=rescans[1], model=run.path, max_steps=1)
    assert again.summary["before"] == pytest.approx(run.summary["after"])


def test_a_second_run_embeds_nothing(backbone, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data")
    first = refine(data, tmp_path / "first", model=backbone, max_steps=2)
    assert "simulated shifts (stain, blur, exposure" in first.summary["notes"][0]
    monkeypatch.setattr(ShiftedPicture, "image", lambda *arguments, **options: pytest.fail("a view was embedded again"))
    second = refine(data, tmp_path / "second", {"loss.anchor": 5}, model=backbone, max_steps=2)
    assert second.summary["before"] == first.summary["before"]


def test_a_folder_without_labels_and_held_out_twins(rescans, tmp_path):
    for path in list(rescans[1].parent.glob("*-north.png"))[:12]:
        (tmp_path / "images").mkdir(exist_ok=True)
        (tmp_path / "images" / path.name).write_bytes(path.read_bytes())
    assert set(refine(tmp_path / "images", tmp_path / "a", max_steps=1).summary["after"]) == {
        "twin_top1",
        "twin_top1_unseen",
    }
    held_out = refine(rescans[1], tmp_path / "b", REAL_TWINS, max_steps=1)
    assert "6 real twins that find their own image among 3" in held_out.summary["notes"][0]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"data.twin_column": "patient"}, 'no column "patient"'),
        ({"eval.site_column": "scanner"}, 'no column "scanner"'),
        (REAL_TWINS, "Too few images"),
        ({"shifts.views": 0}, "there are no twins"),
        ({"shifts.unseen": "blur"}, "both have blur"),
        ({"images.size": 30}, "Try 32"),
    ],
)
def test_what_cannot_work_is_refused(settings, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        refine(write_data(tmp_path / "data", things=12), tmp_path / "run", settings)


@pytest.mark.parametrize(("kinds", "unseen"), [("stain", ("jpeg",)), ("stain,jpeg", ("noise",)), ("jpeg,noise", ())])
def test_the_unseen_shift_is_one_that_is_not_trained_on(kinds, unseen):
    assert resolve("refine", overrides={"data.path": "x", "shifts.kinds": kinds}).shifts.unseen_kinds() == unseen


def test_validation_comes_as_often_as_asked(rescans, tmp_path):
    run = refine(rescans[1], tmp_path / "run", {**REAL_TWINS, "eval.every_steps": 5}, max_steps=12)
    assert [line["step"] for line in run.history if line["kind"] == "validation"] == [0, 5, 10, 12]
