import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import burnish
from burnish.data.scenes import write_scenes
from burnish.errors import InputError
from burnish.recipes.vljepa.build import load_release
from burnish.recipes.vljepa.footprint import PassCosts
from burnish.release.publish import publish
from tests.recipes.vljepa.parts import perturbed, prepared, save_stand_in


def but_for_a_tie(metrics, images=40):
    """Cached features have 16 bits, which can decide one near tie differently, and on each CPU another."""
    return {
        name: pytest.approx(value, abs=100.1 / images / (6 if "mean" in name else 1)) for name, value in metrics.items()
    }


def rows_of(split):
    return [json.loads(line) for line in (split / "metadata.jsonl").read_text().splitlines()]


def test_training_improves_on_the_closed_form_start(trained):
    assert trained.summary["last"]["mean_recall"] > trained.summary["before"]["mean_recall"]


def test_after_is_what_a_user_of_the_release_measures(trained, scenes):
    assert trained.summary["released_step"] > 0
    release, rows = load_release(trained.path), rows_of(scenes / "val")
    names = sorted({row["file_name"] for row in rows})
    images = [Image.open(scenes / "val" / name) for name in names]
    inputs = release.processor(images=images, text=[row["caption"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        scores = release.model(**inputs).logits_per_image
    owners = torch.tensor([names.index(row["file_name"]) for row in rows])
    after = but_for_a_tie(trained.summary["after"])
    for k in (1, 5, 10):
        t2i = (scores.T.topk(k).indices == owners[:, None]).any(dim=1)
        i2t = (owners[scores.topk(k).indices] == torch.arange(len(names))[:, None]).any(dim=1)
        assert 100 * t2i.float().mean().item() == after[f"t2i_r{k}"]
        assert 100 * i2t.float().mean().item() == after[f"i2t_r{k}"]
    assert burnish.evaluate(trained.path, scenes / "val") == after


def test_search_and_classify_agree_with_the_vectors(trained, scenes):
    model = burnish.load(trained.path)
    paths = sorted(str(path) for path in (scenes / "val").glob("*.png"))
    cosines = model.embed(paths) @ model.embed_texts(["red", "two blue squares"]).T
    found = model.search(paths, "two blue squares", top=3)
    assert [hit["path"] for hit in found] == [paths[i] for i in np.argsort(-cosines[:, 1])[:3]]
    assert model.search(paths, paths[7])[0]["path"] == paths[7]
    labels = [hit["text"] for hit in model.classify([Image.open(path) for path in paths], ["red", "two blue squares"])]
    assert labels == [["red", "two blue squares"][i] for i in cosines.argmax(axis=1)]


def test_a_run_continues_from_another(trained, scenes, tmp_path):
    again = burnish.train(scenes, tmp_path / "run", preset="tiny", model=trained.path, max_steps=1)
    assert again.summary["before"] == trained.summary["after"]


@pytest.mark.parametrize("multiplier", [0, 0.1])
@pytest.mark.parametrize("data", ["scenes", "questions"])
def test_a_split_batch_has_the_gradient_of_the_whole(data, multiplier, request):
    rates = {"x_encoder__lr_multiplier": multiplier, "y_encoder__lr_multiplier": multiplier}
    stage = next(prepared(request.getfixturevalue(data), **rates, predictor__noise=0.5).stages())
    task = perturbed(stage.task).train()

    def loss_and_gradients(cuts):
        task.zero_grad()
        parts = [stage.batches.load(3, start, stop) for start, stop in pairwise(cuts)]
        task.prepare(parts, 3)
        losses = [task(part, 3).total for part in parts]
        for loss in losses:
            loss.backward()
        return sum(losses).item(), {name: p.grad.clone() for name, p in task.named_parameters() if p.requires_grad}

    whole, split = loss_and_gradients([0, 15]), loss_and_gradients([0, 5, 14, 15])
    assert split[0] == pytest.approx(whole[0], rel=1e-5)
    assert whole[1]["logit_scale"].abs() > 0
    assert {name[:9] for name in whole[1] if "_encoder" in name} == (
        {"x_encoder", "y_encoder"} if multiplier else set()
    )
    torch.testing.assert_close(split[1], whole[1], rtol=1e-3, atol=2e-4)


def test_both_passes_of_a_split_batch_draw_the_same_dropout(scenes):
    stage = next(prepared(scenes, predictor__dropout=0.5).stages())
    task, seen = perturbed(stage.task).train(), []
    task.predictor.register_forward_hook(lambda _module, _inputs, output: seen.append(output.detach()))
    parts = [stage.batches.load(0, 0, 8), stage.batches.load(0, 8, 16)]
    task.prepare(parts, 0)
    for part in parts:
        task(part, 0).total.backward()
    torch.testing.assert_close(seen[2:], seen[:2])


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_step_0_of_a_paired_model_is_that_model(kind, scenes, tmp_path):
    folder = save_stand_in(kind, tmp_path / kind)
    recipe = prepared(scenes, model=str(folder), x_encoder__image_size=None)
    texts = ["one red circle", "two blue squares at the top"]
    images = [Image.open(path).resize((57, 31)) for path in sorted((scenes / "val").glob("*.png"))[:3]]
    padding = {"padding": "max_length", "max_length": 48, "return_attention_mask": False}
    stock_inputs = {
        **transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt"),
        **transformers.AutoTokenizer.from_pretrained(folder)(
            texts, return_tensors="pt", **(padding if kind == "siglip" else {"padding": True})
        ),
    }
    spelled = [text.title() for text in texts] if kind == "siglip" else texts
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(**stock_inputs)
        found = recipe.encoding.model(**recipe.encoding.processor(images=images, text=spelled, return_tensors="pt"))
    for name in ("image_embeds", "text_embeds", "logits_per_image"):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-4)
    np.testing.assert_allclose(burnish.load(folder, precision="fp32").embed(images), expected.image_embeds, atol=1e-4)
    perturbed(recipe.encoding.model)
    assert publish(recipe.package(), tmp_path / "release").passed


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_other_encoders_release(kind, scenes, tmp_path):
    names = {
        "x_encoder__name": save_stand_in(kind, tmp_path / "x"),
        "y_encoder__name": save_stand_in("bert", tmp_path / "y"),
    }
    recipe = prepared(scenes, **names)
    perturbed(recipe.encoding.model)
    assert publish(recipe.package(), tmp_path / "release").passed
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "release").glob("*.json"))


def test_encoders_in_the_wrong_place_are_named(scenes, tmp_path):
    bert = save_stand_in("bert", tmp_path / "bert")
    with pytest.raises(InputError, match="does not read images"):
        prepared(scenes, x_encoder__name=bert)
    for file in bert.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        prepared(scenes, y_encoder__name=bert)


def test_five_examples_train(tmp_path):
    data = write_scenes(tmp_path / "data", train=5, val=1, size=48) / "train"
    summary = burnish.train(data, tmp_path / "run", preset="tiny", settings={"train.batch_size": 3}).summary
    assert summary["steps"] > 0 and summary["verified"] and summary["verdict"] == "same"


def test_a_budget_takes_fewer_images_and_steps_and_says_so(scenes, monkeypatch, tmp_path):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path))
    seconds = {"image": 1.0, "text": 0.0, "prediction": 0.03, "overhead": 0.02}
    monkeypatch.setattr(
        PassCosts, "timed", lambda _, budget: PassCosts(*(each * budget.rate for each in seconds.values()))
    )
    recipe = prepared(scenes, seed=0, train__epochs=50)
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cold"))
    del recipe.encoding.image_cache
    recipe.settings.train.max_steps = recipe.settings.train.max_images = recipe.settings.eval.max_images = None
    recipe.settings.eval.every_steps = 1000
    plan = recipe.plan(150)
    assert 130 < plan.seconds <= 150
    assert len(recipe.splits["train"].pairs.paths) == recipe.settings.train.max_images < 120
    assert f"{recipe.settings.train.max_images} of 120 images are trained on" in " ".join(plan.notes)
    assert recipe.plan(5).steps == plan.steps  # a resumed run keeps its plan


def test_test_data_gives_the_metrics_and_picks_nothing(trained, scenes, tmp_path):
    test = shutil.copytree(scenes / "val", tmp_path / "test")
    rows = rows_of(test)[:30]
    for row in rows[::2]:
        Image.open(test / row["file_name"]).rotate(90).save(test / row["file_name"])
    (test / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = burnish.train(scenes, tmp_path / "run", test=test, preset="tiny", settings={"train.epochs": 6})
    assert run.summary["released_step"] == trained.summary["released_step"]
    assert run.summary["measured_on"] == "test"
    assert run.summary["after"] == but_for_a_tie(burnish.evaluate(run.path, test), images=15)


def test_a_run_that_does_harm_says_so_and_releases_the_start(scenes, tmp_path):
    summary = burnish.train(scenes, tmp_path / "run", preset="tiny", settings={"train.lr": 3}).summary
    assert (summary["last_verdict"], summary["verdict"], summary["released_step"]) == ("worse", "same", 0)
    assert burnish.evaluate(tmp_path / "run", scenes / "val") == but_for_a_tie(summary["before"])
