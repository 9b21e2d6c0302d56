import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import burnish
from burnish.checkpoints import read_weights
from burnish.cli import main
from burnish.config.resolve import resolve
from burnish.config.shared import DataSettings
from burnish.config.vit import ViTSettings
from burnish.hardware import choose_machine
from burnish.models import load_teacher
from burnish.readers import check_data
from burnish.readers.legend import IGNORED
from burnish.recipes.segment import segmenter
from burnish.recipes.segment.recipe import SegmentRecipe
from burnish.release.spot_check import compare_recorded
from tests.recipes.dino import tiny as dino
from tests.recipes.segment import tiny
from tests.web.serving import served

VALUES = np.array([0, 2, 7], np.uint8)
TINY = {"preset": "tiny", "max_steps": 40}


def prepared(folder, **overrides):
    settings = resolve("segment", preset="tiny", overrides={"data.path": str(folder), **overrides})
    torch.manual_seed(0)
    recipe = SegmentRecipe(settings, check_data(settings.data, 0), choose_machine("cpu", "fp32"))
    recipe.plan(None)
    recipe.prepare()
    return recipe


def predicted(run, images):
    return [found.classes for found in burnish.load(run.path, precision="fp32").segment(images)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tiny.write_data(tmp_path_factory.mktemp("segment"), names=["0 ground", "2 disc", "7 box", "9 unicorn"])
    for path in folder.glob("*/masks/*.png"):
        Image.fromarray(VALUES[np.array(Image.open(path))]).save(path)
    return folder


@pytest.fixture(scope="module")
def run(data):
    return burnish.train(data, data.with_name("run"), **TINY)


def test_masks_select_the_recipe_and_it_learns_them(run):
    summary = run.summary
    assert (summary["recipe"], summary["verified"]) == ("segment", True)
    assert "logits, validation examples" in json.dumps(summary["verification"])
    assert 50 < summary["before"]["miou"] < summary["after"]["miou"] - 5
    assert "iou/unicorn" not in summary["after"] and '"unicorn"' in summary["notes"][0]


def test_the_command_writes_masks_whose_one_confusion_matrix_gives_the_runs_miou(run, data, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["segment", str(run.path), str(data / "val" / "images"), "--out", str(out), "--overlay", "--json"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    confusion = np.zeros((8, 8))
    for line, path in zip(lines, sorted((data / "val" / "masks").iterdir()), strict=True):
        truth, written = (np.array(Image.open(file)) for file in (path, out / path.name))
        assert written.shape == truth.shape == Image.open(line["overlay"]).size[::-1]
        assert set(np.unique(written)) <= set(VALUES) and line["areas"]["box"] == (written == 7).sum()
        np.add.at(confusion, (truth, written), 1)
    shared = confusion.diagonal()[VALUES]
    miou = 100 * np.mean(shared / ((confusion.sum(axis=0) + confusion.sum(axis=1))[VALUES] - shared))
    assert miou == pytest.approx(run.summary["after"]["miou"], abs=0.05)
    assert burnish.evaluate(run.path, data)["miou"] == pytest.approx(miou)


def test_the_command_keeps_equal_stems_apart_and_overwrites_no_mask_of_the_users(run, data, tmp_path):
    assert main(["segment", str(run.path), str(data), "--out", str(tmp_path / "out")]) == 0
    assert {tmp_path / "out" / split / "images" / "0.png" for split in ("train", "val")} <= set(tmp_path.rglob("*"))
    assert main(["segment", str(run.path), str(data / "val" / "images"), "--out", str(data / "val" / "masks")]) == 2


def test_the_command_segments_images_without_masks_and_nameless_ones_in_a_table(run, data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "data" / "train")
    shutil.copytree(data / "val" / "images", tmp_path / "data" / "test")
    assert main(["segment", str(run.path), str(tmp_path / "data"), "--out", str(tmp_path / "out")]) == 0
    assert len(list((tmp_path / "out").rglob("*.png"))) == 15

    images = [{"bytes": path.read_bytes()} for path in sorted((data / "val" / "images").iterdir())]
    parquet.write_table(pyarrow.table({"image": images}), tmp_path / "val.parquet")
    assert main(["segment", str(run.path), str(tmp_path / "val.parquet"), "--out", str(tmp_path / "rows")]) == 0
    assert {path.name for path in (tmp_path / "rows").glob("*.png")} == {
        f"val.parquet-row-{n}.png" for n in range(1, 6)
    }


@pytest.mark.parametrize(("void", "settings"), [(255, {}), (30, {"data.ignore_value": "30"})])
def test_evaluation_leaves_out_a_void_that_training_never_saw(run, data, tmp_path, void, settings):
    folder, confusion = shutil.copytree(data / "val", tmp_path / "other"), np.zeros((3, 3))
    for path, classes in zip(sorted((folder / "masks").iterdir()), predicted(run, folder / "images"), strict=True):
        mask = np.array(Image.open(path))
        np.add.at(confusion, (VALUES.searchsorted(mask[20:]), classes[20:]), 1)
        mask[:20] = void
        Image.fromarray(mask).save(path)
    miou = 100 * np.mean(confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()))
    assert burnish.evaluate(run.path, folder, settings={"train.precision": "fp32", **settings})[
        "miou"
    ] == pytest.approx(miou)


def test_the_report_shows_the_worst_image_with_its_truth_and_its_prediction(run):
    page = (run.path / "report.html").read_text(encoding="utf-8")
    examples = json.loads((run.path / "evaluations" / run.summary["evaluations"]["after"]).read_text())["examples"]
    worst, shown = min(examples, key=lambda example: example["score"]), page[page.index("<h3>Worst") :]
    assert all(part in shown for part in (Path(worst["image"]).name, worst["mask"], worst["prediction"]))
    assert re.search(rf"box</span>.*?{run.summary['after']['iou/box']:.1f}.*?unicorn.*?absent", shown, re.DOTALL)


@pytest.mark.slow
def test_the_api_gives_a_mask_at_the_uploads_own_size(run, data, tmp_path):
    photo = tmp_path / "photo.jpg"  # large enough for the other routes to decode at half its size
    Image.open(data / "val" / "images" / "0.png").resize((2050, 2048)).save(photo)
    with served(run.path) as client:
        assert client.get("/api/model").json() == {"abilities": ["segment"]}
        answer = client.post("/api/segment", content=photo.read_bytes()).json()
        assert client.post("/api/segment", content=b"words").status_code == 400
    mask = np.array(Image.open(io.BytesIO(base64.b64decode(answer["mask"].partition(",")[2]))))
    assert mask.shape == (2048, 2050) and set(np.unique(mask)) == set(VALUES)
    assert [region["pixels"] for region in answer["regions"]] == [(mask == value).sum() for value in (0, 2, 7, 9)]


@pytest.mark.slow
def test_captions_win_over_masks_unless_the_recipe_is_named(tmp_path, capsys):
    folder = tiny.write_data(tmp_path)
    files = [(f"train/images/{number}.png", f"train/masks/{number}.png") for number in range(10)]
    rows = [f"{image},{mask},{words} of {image}" for image, mask in files for words in ("a view", "a picture")]
    (folder / "rows.csv").write_text("\n".join(["image,mask,caption", *rows]))
    assert main(["check", str(folder / "rows.csv")]) == 0 and "give --recipe segment" in capsys.readouterr().out
    assert check_data(DataSettings(path=str(folder / "rows.csv")), 0).kind == "captions"
    run = burnish.train(folder / "rows.csv", tmp_path / "run", recipe="segment", preset="tiny", max_steps=1)
    splits = json.loads((run.path / "data_check.json").read_text())["splits"]
    assert splits["train"]["rows"] + splits["val"]["rows"] == 10
    assert burnish.resume(run.path).summary["verified"] and "miou" in burnish.evaluate(run.path, folder / "rows.csv")


def test_a_release_of_other_weights_fails_on_the_validation_examples(data):
    recipe = prepared(data)
    recorded = recipe.spot_check()
    recorded.tolerance = 0.02
    assert compare_recorded(recorded, recipe.spot_check().outputs)[0].passed
    with torch.no_grad():
        recipe.task.decoder.linear.weight.mul_(1.1)
    assert not compare_recorded(recorded, recipe.spot_check().outputs)[0].passed


def test_the_size_of_a_batch_of_windows_changes_no_mask(run, data, monkeypatch):
    together = predicted(run, data / "val" / "images")
    monkeypatch.setattr(segmenter, "_CPU_TOKENS", 1)
    assert all((one == other).mean() > 0.999 for one, other in zip(together, predicted(run, data / "val" / "images")))


def test_only_the_last_block_is_tuned(run):
    first, last = (read_weights(run.path / "checkpoints" / f"step-{step:06d}") for step in (0, 40))
    changed = {name for name in first if "backbone" in name and not torch.equal(first[name], last[name])}
    assert changed == {name for name in first if ".blocks.1." in name}


def test_a_crops_pixels_patches_and_classes_belong_together(data):
    recipe = prepared(data, **{"images.scale": 1.3, "crops.context": 64})
    batch = recipe.batches.load(0, 0, 8)
    shown = torch.cdist(batch["pixels"].flatten(2).mT, torch.tensor(tiny.COLOURS).float()[None]).argmin(dim=2)
    classes = batch["classes"].flatten(1)
    assert (shown == classes)[classes != IGNORED].float().mean() > 0.98

    for pixels, rows, kept in zip(batch["pixels"], batch["tokens"], batch["kept"]):
        at = next(
            at for at in range(len(recipe.batches.windows)) if torch.equal(recipe.batches.windows.tokens[at], rows)
        )
        top, left = (8 * side for side in divmod(int(kept[0]), 8))
        assert torch.equal(recipe.batches.windows.pixels[at][:3, top : top + 32, left : left + 32], pixels)
    # With all of a window as context, the untrained tail gives what the cache holds.
    inputs = batch["pixels"], batch["tokens"], batch["kept"]
    cached, computed = (recipe.task.logits(*inputs, through_tail=through) for through in (False, True))
    torch.testing.assert_close(computed, cached, atol=0.05, rtol=0)


def test_a_rare_class_is_in_many_crops_and_empty_masks_do_no_harm(tmp_path):
    random = np.random.default_rng(0)
    masks = [tiny.draw_classes((64, 64), random) % 2 for _ in range(20)]
    masks[0][:], masks[1][:], masks[2][5:8, 5:8] = 255, 0, 2
    for number, classes in enumerate(masks):
        tiny.write_pair(tmp_path / ("train" if number < 18 else "val"), number, classes, random)
    recipe = prepared(tmp_path, **{"train.batch_size": 1})
    batches = [recipe.batches.load(step, 0, 1) for step in range(recipe.batches.steps_per_epoch)]
    assert np.mean([bool((batch["classes"] == 2).any()) for batch in batches]) > 0.1
    recipe.task(next(batch for batch in batches if (batch["classes"] == IGNORED).all()), 0).total.backward()
    assert all(param.grad.isfinite().all() for param in recipe.task.decoder.parameters())


def test_a_time_budget_lowers_the_images_and_the_steps(tmp_path):
    settings = resolve("segment", preset="tiny", overrides={"data.path": str(tiny.write_data(tmp_path, train=20))})
    recipe = SegmentRecipe(settings, check_data(settings.data, 0), choose_machine("cpu", "fp32"))
    plan = recipe.plan(0.0)
    assert (settings.train.max_images, plan.steps) == (8, 1) and "8 of 20 images are trained on" in str(plan.notes)


@pytest.mark.slow
def test_all_blocks_train_on_augmented_windows_of_deep_images_and_any_checkpoint_releases(tmp_path):
    data = tiny.write_data(tmp_path)
    for path in data.glob("*/images/*.png"):
        Image.fromarray(np.array(Image.open(path))[..., 0].astype(np.uint16) * 4 + 1000).save(path)
    settings = {"tune.blocks": "all", "tune.share": 0.5, "vit.pos_embed_grid": 0, "images.scale": 1.5}
    run = burnish.train(data, tmp_path / "run", preset="tiny", max_steps=8, settings=settings)
    first, last = (read_weights(run.path / "checkpoints" / f"step-{step:06d}") for step in (0, 8))
    name = "backbone.network.patch_embed.proj.weight"
    assert run.summary["verified"] and not torch.equal(first[name], last[name])
    found = burnish.evaluate(run.path / "checkpoints" / "step-000008", data, settings={"train.precision": "fp32"})
    assert found["miou"] == pytest.approx(run.summary["last"]["miou"], abs=0.1)


@pytest.mark.slow
def test_without_tuned_blocks_the_decoder_trains_alone(data, tmp_path):
    run = burnish.train(data, tmp_path / "run", preset="tiny", max_steps=4, settings={"tune.blocks": 0})
    first, last = (read_weights(run.path / "checkpoints" / f"step-{step:06d}") for step in (0, 4))
    assert {name.partition(".")[0] for name in first if not torch.equal(first[name], last[name])} == {"decoder"}
    assert run.summary["verified"]


@pytest.mark.slow
def test_a_dino_run_is_the_backbone(data, tmp_path):
    images = dino.write_data(tmp_path / "images")
    start = burnish.train(images, tmp_path / "dino", recipe="dino", preset="tiny", max_steps=2)
    recipe = prepared(data, **{"model": str(start.path), **{f"vit.{name}": None for name in ViTSettings.model_fields}})
    pixels = torch.rand(1, 3, 64, 64)
    ours, theirs = (each(pixels).patches for each in (recipe.task.backbone.network, load_teacher(weights=start.path)))
    torch.testing.assert_close(ours, theirs)
    assert recipe.evaluate("val").metrics["miou"] > 40
