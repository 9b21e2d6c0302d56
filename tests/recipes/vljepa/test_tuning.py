"""The encoders' last blocks, blends, the correction for hubs, and what a run forgot."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize

import burnish
from burnish.checkpoints import read_weights
from burnish.cli import main
from burnish.data.scenes import write_boards
from burnish.models.vljepa.hubs import IMAGE, TEXT, Hubs
from burnish.recipes.vljepa.finishing import Finishing
from tests.recipes.vljepa.parts import perturbed, prepared, save_stand_in
from tests.recipes.vljepa.tiny import write_data

TUNED = {"tuning__image_blocks": 1, "tuning__text_blocks": 1, "y_encoder__lr_multiplier": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("tuning"))


def encoders(kind, folder):
    if kind == "random":
        return {"x_encoder__layers": 3, "y_encoder__layers": 2}
    return {"model": str(save_stand_in(kind, folder / kind, layers=2)), "x_encoder__image_size": 24}


@pytest.mark.parametrize("kind", ["random", "siglip", "clip", "dinov2", "resnet"])
@torch.no_grad()
def test_cached_activations_give_what_the_whole_encoders_give_after_training(data, kind, tmp_path):
    recipe = prepared(data, **TUNED, **encoders(kind, tmp_path))
    (stage,), val, model = recipe.stages(), recipe.splits["val"], recipe.encoding.model
    before = {name: value.clone() for name, value in model.state_dict().items()}
    perturbed(stage.task)
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved <= stage.task.state_dict().keys() and not any("embeddings" in name for name in moved)
    assert {"x_encoder", "y_encoder"} <= {name.partition(".")[0] for name in moved}
    torch.testing.assert_close(val.images(), recipe.encoding.images(val.pairs.paths), atol=0.02, rtol=0.02)
    torch.testing.assert_close(val.texts(), recipe.encoding.texts(val.pairs.text_ids), atol=0.02, rtol=0.02)


def test_with_all_patches_kept_in_any_order_the_tokens_are_the_same(data):
    recipe = prepared(data, **TUNED, **encoders("random", None))
    split, activations = recipe.image_tail.split, recipe.splits["val"].front_inputs.cached[:3]
    kept = torch.stack([torch.randperm(split.droppable_tokens) for _ in activations])
    torch.testing.assert_close(split.tokens(activations, kept), split.tokens(activations))


def test_micro_batches_of_images_give_the_whole_batchs_gradient(data):
    sizes = {"x_encoder__image_size": 64, "tuning__token_share": 0.5, "predictor__noise": 0.5}
    (stage,) = prepared(data, **TUNED, **encoders("random", None), **sizes).stages()
    task, images, found = perturbed(stage.task).train(), stage.batches.size(0), []
    for cuts in ([0, images], [0, 1, 6, images]):
        batches = [stage.batches.load(0, start, stop) for start, stop in pairwise(cuts)]
        assert all(batch["kept"].shape[1] < 64 for batch in batches)
        task.zero_grad()
        task.prepare(batches, 0)
        sum(task(batch, 0).total for batch in batches).backward()
        found.append({name: each.grad.clone() for name, each in task.named_parameters() if each.requires_grad})
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_dot_product_holds_the_published_correction():
    hubs, draw = (
        Hubs([20, 9], 12),
        lambda rows: normalize(torch.nn.functional.pad(torch.randn(rows, 10), (0, 2)), dim=1),
    )
    images, texts = draw(5), draw(7)
    assert torch.equal(hubs(images, IMAGE), images)
    hubs.load_state_dict(
        {"texts": draw(20), "images": draw(9), "usual": torch.zeros(2), "strength": torch.tensor([0.5])}
    )
    leads = [
        (own @ other.T).sort().values[:, -6:].mean(1) for own, other in ((images, hubs.texts), (texts, hubs.images))
    ]
    expected = images @ texts.T - 0.5 * leads[0][:, None] - 0.5 * leads[1]
    torch.testing.assert_close(hubs(images, IMAGE) @ hubs(texts, TEXT).T, expected)


def test_finishing_keeps_the_best_blend_and_only_a_correction_that_helps(data):
    recipe = prepared(data)
    task, weight = next(recipe.stages()).task, recipe.encoding.model.predictor.head.weight
    finishing = Finishing(task, [0.25, 0.5], recipe.splits["train"], 0)
    for scores, share, strength in (([1, 3, 2, 2], 0.25, 0), ([1, 1, 0, 2], 1, 0.5)):
        weight.data.fill_(8)
        assert finishing(iter(scores).__next__) == max(scores)
        assert (float(weight.detach().mean()), float(task.hubs.strength)) == (8 * share, strength)
    with pytest.raises(StopIteration):
        finishing(iter([1, 2]).__next__)
    assert float(weight.detach().mean()) == 8


def test_a_tuned_run_releases_what_it_measured_and_says_what_it_forgot(data, tmp_path, monkeypatch, capsys):
    def always_corrected(self, score):
        return finish(self, iter([0, 1, 2]).__next__) and score() + 100

    finish, other = Finishing.__call__, write_boards(tmp_path / "boards", train=4, val=12)
    monkeypatch.setattr(Finishing, "__call__", always_corrected)
    settings = {"tuning.image_blocks": 1, "x_encoder.image_size": 24, "eval.retained": other, "tuning.lr": 1e-3}
    settings |= {"x_encoder.name": save_stand_in("dinov2", tmp_path / "x", layers=2)}
    settings |= {"y_encoder.name": save_stand_in("bert", tmp_path / "y"), "y_encoder.lr_multiplier": 0}
    run = burnish.train(data, tmp_path / "run", preset="tiny", max_steps=6, settings=settings)
    summary, last = run.summary, run.path / "checkpoints" / "step-000006"
    assert summary["next_commands"][0] == ["eval", "google/siglip2-base-patch16-224", "RUN"]
    assert any("SigLIP 2" in note for note in summary["notes"]) and summary["candidates"] >= 3
    assert not any("embeddings" in name for name in read_weights(last))

    assert not burnish.export(last, tmp_path / "last").not_checked
    assert load_file(tmp_path / "last/model.safetensors")["hubs.strength"] == 0.5
    measured = burnish.evaluate(tmp_path / "last", other)["mean_recall"]
    assert summary["last"]["retained_recall"] == pytest.approx(measured, abs=3)
    burnish.export(tmp_path / "last", tmp_path / "onnx", format="onnx")
    vectors = [burnish.load(tmp_path / name).embed_texts("two circles") for name in ("last", "onnx")]
    np.testing.assert_allclose(*vectors, atol=0.02)

    assert main(["eval", str(save_stand_in("siglip", tmp_path / "free")), str(run.path)]) == 0
    assert f"against {summary['after']['mean_recall']:.1f} (95% interval of the difference" in capsys.readouterr().err
