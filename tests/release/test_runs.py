"""`release` from burnish's own runs and their checkpoints."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish.checkpoints import read_weights
from burnish.errors import InputError
from burnish.release.vit.source import Statements, read_source
from tests.release.planting import setting
from tests.release.sources import photo, run_snippet


def last_checkpoint(run):
    return run.path / "checkpoints" / f"step-{run.summary['last_step']:06d}"


@pytest.mark.parametrize("recipe", ["classify", "dino", "refine", "vljepa", "seq2seq"])
def test_a_run_is_released_again_in_16_bits(trained, recipe, tmp_path):
    run = trained(recipe)
    assert burnish.export(run.path, tmp_path / "half", dtype="bf16").passed
    tensors = load_file(tmp_path / "half/model.safetensors").values()
    assert {tensor.dtype for tensor in tensors if tensor.is_floating_point()} == {torch.bfloat16}
    assert burnish.verify(tmp_path / "half").passed
    card = (tmp_path / "half/README.md").read_text(encoding="utf-8")
    assert "## Results" in card and "bf16 weights" in card
    with pytest.raises(InputError, match="would be lost"):
        burnish.export(run.path, run.path / "release", overwrite=True)


@pytest.mark.parametrize(
    ("recipe", "stored", "released"),
    [
        ("dino", "teacher.backbone.cls_token", "embeddings.cls_token"),
        ("refine", "head.Q", "head.Q"),
        ("vljepa", "predictor.head.weight", "predictor.head.weight"),
        ("seq2seq", "encoder.final_layer_norm.weight", "encoder.final_layer_norm.weight"),
    ],
)
def test_a_checkpoint_is_released_with_its_own_weights(trained, recipe, stored, released, tmp_path):
    checkpoint = last_checkpoint(trained(recipe))
    made = burnish.export(checkpoint, tmp_path / "release")
    [expected] = (tensor for name, tensor in read_weights(checkpoint).items() if name.endswith(stored))
    assert torch.equal(load_file(tmp_path / "release/model.safetensors")[released], expected)
    assert ("the teacher's" in " ".join(made.assumptions)) == (recipe == "dino")


def test_a_refine_checkpoint_keeps_the_filter_that_it_trained_with(trained, tmp_path):
    earlier = trained("refine")
    start = shutil.copytree(earlier.path / "release", tmp_path / "start")
    setting("preprocessor_config.json", "resample", value=2)(start)
    data, size = earlier.config["data"]["path"], {"images.size": earlier.config["images"]["size"]}
    run = burnish.train(data, tmp_path / "run", recipe="refine", model=start, max_steps=1, settings=size)
    assert read_source(last_checkpoint(run), Statements()).preprocessing.resample == 2


@pytest.mark.parametrize("recipe", ["dino", "refine"])
def test_a_backbones_run_goes_to_timm(trained, recipe, tmp_path):
    run = trained(recipe)
    burnish.export(run.path, tmp_path / "timm", format="timm")
    image = photo(32, 32)
    expected = torch.from_numpy(burnish.load(run.path, precision="fp32").embed([image]))
    torch.testing.assert_close(run_snippet(tmp_path / "timm", image)["embedding"], expected, atol=1e-4, rtol=0)
    assert burnish.verify(run.path, against=tmp_path / "timm/model.safetensors").passed


def test_the_backbone_of_any_other_recipe_is_converted_too(trained, tmp_path):
    run = shutil.copytree(trained("dino").path, tmp_path / "run")
    setting("summary.json", "recipe", value="supervised")(run)
    assert burnish.export(run, tmp_path / "timm", format="timm").passed


def test_what_does_not_apply_to_a_text_model_is_refused(trained, tmp_path):
    run = trained("seq2seq")
    with pytest.raises(InputError, match="cannot be written as timm"):
        burnish.export(run.path, tmp_path / "release", format="timm")
    with pytest.raises(InputError, match="knows its architecture"):
        burnish.export(run.path, tmp_path / "release", image_size=32)
    with pytest.raises(InputError, match="--against is for vision transformers"):
        burnish.verify(run.path, against=last_checkpoint(run))
