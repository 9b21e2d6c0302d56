import numpy as np
import pytest
import torch
from PIL import Image

from burnish.errors import InputError
from burnish.inference.encoder import Picture, Sample
from burnish.planning.budget import Budget
from burnish.recipes.dino import planning
from burnish.recipes.dino.planning import common_shift, suitability
from tests.recipes.dino.by_hand import planned, pretrained
from tests.recipes.dino.tiny import write_data


@pytest.mark.parametrize(("resolution", "sides"), [(64, (112, 56)), (150, (140, 70)), (400, (224, 112))])
def test_crop_sizes_follow_the_data(tmp_path, resolution, sides):
    for number in range(4):
        Image.new("RGB", (resolution + 30, resolution), (60 * number, 0, 0)).save(tmp_path / f"{number}.png")
    recipe, _ = planned(tmp_path, {"model": None, "vit.patch_size": 14}, "adapt")
    assert (recipe.settings.crops.global_size, recipe.settings.crops.local_size) == sides


def test_scratch_plans_a_7b_model_without_allocating_it(images):
    recipe, plan = planned(images, {"vit.arch": "dinov3_vit7b16"}, "scratch")
    assert plan.parameters == {"backbone": 6_716_043_264}
    assert recipe.start.network.cls_token.is_meta and recipe.footprint().cpu_micro_batch == 1


@pytest.mark.parametrize(("best", "stored"), [(64, "own"), (32, 32), (48, 48)])
def test_the_start_is_measured_and_released_at_its_best_size(images, tmp_path, monkeypatch, best, stored):
    monkeypatch.setattr(planning, "suitability", lambda encoder, *_: float(encoder.preprocessing.size[0] == best))
    recipe, _ = planned(images, {"model": pretrained(tmp_path / "model"), "crops.global_size": 32}, "adapt")
    recipe.prepare()
    assert recipe.settings.eval.start_size == stored
    assert f"{best} x {best} px" in recipe.evaluate("val").notes[-1]
    assert f"{best} x {best} px" in recipe.package().card.summary
    recipe.task.after_step(0)
    assert "32 x 32 px" in recipe.evaluate("val").notes[-1]


@pytest.mark.parametrize("by_label", [True, False])
def test_a_size_that_loses_the_picture_suits_less(images, tmp_path, by_label):
    recipe, _ = planned(images, {"model": pretrained(tmp_path / "model")}, "adapt")
    sharp, blind = recipe.start.encoder(32), recipe.start.encoder(16)
    blind.class_tokens = lambda pictures, _: torch.randn(len(pictures), 32, generator=torch.Generator().manual_seed(0))
    assert suitability(sharp, recipe.samples, 54, by_label) > suitability(blind, recipe.samples, 54, by_label) + 0.05


@pytest.mark.parametrize("has_sky", [True, False])
def test_the_starting_model_tells_whether_images_have_a_top(images, tmp_path, has_sky):
    recipe, _ = planned(images, {"model": pretrained(tmp_path / "model")}, "adapt")
    random, samples = np.random.default_rng(0), []
    for number in range(64):
        pixels = random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[: 2 * has_sky] = (120, 180, 255)
        Image.fromarray(pixels).resize((32, 32)).save(path := tmp_path / f"{number}.png")
        samples.append(Sample(Picture.of(str(path)), "", None))
    shift = common_shift(recipe.start.encoder(32), samples)
    assert shift > 0.2 if has_sky else abs(shift) < 0.05


def test_a_time_budget_shortens_training_and_evaluation_and_stored_choices_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "calibrate", lambda budget, *_: setattr(budget, "rate", 1e11))
    data, vit_small = write_data(tmp_path, each=110), {"model": None, "crops.global_size": 224}
    roomy, unhurried = planned(data, vit_small, "adapt", seconds=1e6)
    tight, hurried = planned(data, vit_small, "adapt", seconds=200)
    assert (unhurried.steps, roomy.settings.eval.bank_images) == (104, 297)
    assert 1 < hurried.steps < 10 and tight.settings.eval.bank_images < 297
    assert 170 < hurried.seconds <= 200
    assert sum("To fit the time budget" in note for note in hurried.notes) == 2

    stored = tight.settings.model_dump()
    assert any("will be exceeded" in note for note in tight.plan(20).notes)
    assert tight.settings.model_dump() == stored


def test_what_cannot_work_is_refused_with_its_cure(images, tmp_path):
    other = pretrained(tmp_path / "other", patch_size=4)
    with_registers = pretrained(tmp_path / "registers", pos_embed_antialias=True, n_storage_tokens=4)
    refusals = [
        ("tiny", {"crops.global_size": 30}, "multiples of 8, such as 32"),
        ("tiny", {"teacher.distil_from": other}, "the student's patch size"),
        ("tiny", {"gram.teacher": other}, "gram.teacher"),
        ("tiny", {"ibot.mask_probability": 1}, "set gram.crops to all"),
        ("tiny", {"crops.local_area": [0.5, 0.1]}, "smaller bound comes first"),
        ("adapt", {"model": with_registers, "vit.n_storage_tokens": 0}, "no place for: storage_tokens"),
    ]
    for preset, overrides, cure in refusals:
        with pytest.raises(InputError, match=cure):
            planned(images, overrides, preset)
