import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, AutoModel

import burnish
from burnish.checkpoints import read_weights
from burnish.inference.encoder import ImagePass, Picture
from burnish.models import load_teacher
from tests.recipes.dino.by_hand import one_step, planned, pretrained, staged
from tests.recipes.dino.tiny import draw, write_data


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A stock model, with its own size and normalisation, after some steps of `adapt`."""
    folder = tmp_path_factory.mktemp("adapted")
    train, val = write_data(folder / "train", each=16), write_data(folder / "val", seed=1)
    settings = {"crops.global_size": 32, "train.lr": 3e-3, "train.precision": "fp32", "eval.start_size": "own"}
    model = pretrained(folder / "model")
    return burnish.train(train, folder / "run", val=val, model=model, max_steps=12, settings=settings), train, val


def test_eval_repeats_the_runs_metrics(adapted):
    run, train, val = adapted
    summary, fp32 = run.summary, {"train.precision": "fp32"}
    assert (summary["metric"], summary["verified"]) == ("knn_top1", True)
    assert set(summary["before"]) == {"knn_top1", "linear_top1", "effective_rank", "patch_top1"}
    for model, metrics in ((run.config["model"], "before"), (run.path, "after")):
        found = burnish.evaluate(model, val, train=train, settings=fp32)
        for name in ("knn_top1", "linear_top1", "effective_rank"):
            assert found[name] == pytest.approx(summary[metrics][name], abs=0.01)
    assert "linear_top1" not in burnish.evaluate(run.path, val, settings=fp32)


def test_eval_lets_no_image_vote_for_itself(adapted, tmp_path, capsys):
    run, train, val = adapted
    mixed = shutil.copytree(train, tmp_path / "mixed")
    shutil.copy(val / "red" / "red-0.png", mixed / "red" / "copy.png")
    assert burnish.evaluate(run.path, val, train=val) == burnish.evaluate(run.path, val)
    burnish.evaluate(run.path, val, train=mixed)
    told = capsys.readouterr().err
    assert "or copies: 30 rows" in told and "or copies: 1 row" in told and "by 48 labelled" in told


@pytest.mark.parametrize(("labelled", "voters"), [(True, "48 labelled training images"), (False, "the others")])
def test_eval_scores_a_held_out_split_by_the_training_split(adapted, tmp_path, capsys, labelled, voters):
    write_data(tmp_path / "drawn", each=16, labelled=labelled).rename(tmp_path / "drawn" / "train")
    shutil.copytree(adapted[2], tmp_path / "drawn" / "val")
    assert ("linear_top1" in burnish.evaluate(adapted[0].path, tmp_path / "drawn")) == labelled
    assert re.search(f"30 images (is|are) classified by {voters}", capsys.readouterr().err)


def test_labels_on_the_validation_images_alone_give_knn(unlabelled, tmp_path):
    overrides = {"data.val": str(write_data(tmp_path, seed=1)), "model": pretrained(tmp_path / "model")}
    recipe, _ = planned(unlabelled, overrides | {"crops.global_size": 32}, "adapt")
    recipe.prepare()
    evaluation = recipe.evaluate("val")
    assert recipe.metric == "knn_top1" and recipe.metric in evaluation.metrics
    assert "30 images is classified by the others" in evaluation.notes[0]
    assert (len(recipe.task.dino_targets.queue), len(recipe.task.ibot_targets.queue)) == (60, 8 * 60)


def test_load_teacher_reads_a_checkpoint_folder(adapted):
    folder = adapted[0].path / "checkpoints" / "step-000012"
    stored, teacher = read_weights(folder), load_teacher(weights=folder)
    assert teacher.architecture.num_heads == 2  # shapes alone would suggest one
    assert torch.equal(teacher.cls_token, stored["teacher.backbone.cls_token"])
    assert not torch.equal(teacher.cls_token, stored["student.backbone.cls_token"])


def test_the_cards_snippet_gives_burnishs_features_for_awkward_files(adapted, tmp_path, monkeypatch):
    release = adapted[0].path / "release"
    snippet = re.search(r"```python\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    model, photo = burnish.load(release, precision="fp32"), draw((200, 0, 0), np.random.default_rng(0), (641, 377))
    see_through, turned = photo.copy(), Image.Exif()
    see_through.putalpha(photo.getchannel("G"))
    turned[0x0112] = 6
    monkeypatch.chdir(tmp_path)
    files = [(photo.convert(mode), {"format": "PNG"}) for mode in ("L", "P", "1")]
    for image, options in [
        *files,
        (see_through, {"format": "PNG"}),
        (photo, {"exif": turned}),
        (photo.convert("CMYK"), {}),
    ]:
        image.save("photo.jpg", **options)
        names = {}
        exec(snippet.replace('path = "."', f"path = {str(release)!r}"), names)
        np.testing.assert_allclose(model.embed(["photo.jpg"]), names["embedding"], atol=1e-4)


def _edit_json(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def _swap_query_and_key(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    query, key = (f"encoder.layer.1.attention.attention.{part}.weight" for part in ("query", "key"))
    save_file(tensors | {query: tensors[key], key: tensors[query]}, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("fault", "first_to_fail"),
    [
        (_edit_json("preprocessor_config.json", image_mean=[0.485, 0.456, 0.406]), "pixels"),
        (_edit_json("preprocessor_config.json", resample=2), "pixels"),
        (_edit_json("config.json", hidden_act="relu"), "cls, noise alone"),
        (_edit_json("config.json", num_attention_heads=4), "cls, noise alone"),
        (_swap_query_and_key, "cls, noise alone"),
    ],
)
def test_the_numbers_catch_a_damaged_release(adapted, tmp_path, fault, first_to_fail):
    fault(folder := shutil.copytree(adapted[0].path / "release", tmp_path / "release"))
    failed = [row.name for row in burnish.verify(folder).rows if not row.passed]
    assert failed[0] == first_to_fail and "patch tokens, a batch" in failed


def test_options_without_a_stock_class_are_released_with_their_code(unlabelled, tmp_path):
    options = {"vit.norm_layer": "rmsnorm", "vit.untie_cls_and_patch_norms": True, "vit.ffn_layer": "swiglu"}
    options |= {"vit.pos_embed_rope_min_period": 0.5, "vit.pos_embed_rope_max_period": 8}
    run = burnish.train(unlabelled, tmp_path / "run", preset="tiny", max_steps=2, settings=options)
    assert run.summary["metric"] == "twin_top1"
    assert any("not whether your classes are" in note for note in run.summary["notes"])
    assert burnish.verify(run.path).passed

    release, image = run.path / "release", Image.open(unlabelled / "red-0.png")
    pixels = AutoImageProcessor.from_pretrained(release, trust_remote_code=True)(images=image, return_tensors="pt")
    theirs = AutoModel.from_pretrained(release, trust_remote_code=True)(**pixels).pooler_output.detach()
    for file in release.glob("*.py"):  # burnish itself runs none of them
        file.write_text("raise SystemExit")
    np.testing.assert_allclose(burnish.load(release, precision="fp32").embed(image), theirs, atol=1e-5)


def test_a_ruinous_learning_rate_is_named_and_not_released(images, tmp_path):
    val, model = write_data(tmp_path / "val", seed=1, labelled=False), pretrained(tmp_path / "model")
    settings = {"crops.global_size": 32, "train.lr": 3.0, "train.batch_size": 8, "train.precision": "fp32"}
    summary = burnish.train(images, tmp_path / "run", val=val, model=model, max_steps=12, settings=settings).summary
    assert "collapse" in [finding["kind"] for finding in summary["findings"]]
    assert (summary["last_verdict"], summary["released_step"], summary["after"]) == ("worse", 0, summary["before"])
    released, original = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "run/release", model))
    torch.testing.assert_close(released, original, atol=0, rtol=0)


def test_labels_never_reach_training(images, tmp_path):
    val, flat = write_data(tmp_path / "val", seed=1), tmp_path / "flat"
    flat.mkdir()
    for path in images.rglob("*.png"):
        shutil.copy(path, flat)
    with_labels, without = (one_step(staged(data, {"data.val": str(val)})) for data in (images, flat))
    torch.testing.assert_close(with_labels, without, atol=0, rtol=0)


def test_no_image_is_embedded_twice_by_the_same_weights(images, tmp_path, monkeypatch):
    embedded, batches = [], ImagePass.batches

    def counted(image_pass, items, description=None):
        embedded.extend(item for item in items if isinstance(item, Picture))
        return batches(image_pass, items, description)

    monkeypatch.setattr(ImagePass, "batches", counted)
    overrides = {"model": pretrained(tmp_path / "model", depth=1), "eval.start_size": "own", "crops.upright": True}
    for is_cached in (False, True):
        recipe, _ = planned(images, overrides | {"eval.quick_images": 5}, "adapt")
        recipe.prepare()
        (stage,) = recipe.stages()
        for expected in (0 if is_cached else 60, 60):
            embedded.clear()
            stage.validate()
            recipe.evaluate("val")
            assert len(embedded) == expected
            recipe.task.after_step(0)


@pytest.mark.parametrize(
    "overrides", [{"train.batch_size": 1}, {"crops.local_count": 0, "ibot.weight": 0, "gram.weight": 0}]
)
def test_the_smallest_steps_are_finite_and_leave_no_tensor_without_a_gradient(images, overrides):
    total, gradients, _ = one_step(staged(images, overrides | {"vit.untie_global_and_local_cls_norm": True}))
    assert total.isfinite() and all(gradient.isfinite().all() for gradient in gradients.values())


def test_copies_of_one_image_and_slivers_train(tmp_path):
    (tmp_path / "data").mkdir()
    for number, size in enumerate([(20, 20)] * 4 + [(1, 1), (1, 1000), (3, 3)]):
        Image.new("RGB", size, "teal").save(tmp_path / "data" / f"{number}.png")
    run = burnish.train(tmp_path / "data", tmp_path / "run", preset="tiny", max_steps=3)
    assert (run.summary["verified"], run.summary["skipped_steps"]) == (True, 0)
