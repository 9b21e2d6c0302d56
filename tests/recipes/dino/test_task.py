import math

import pytest
import torch
from torch.nn import functional

from burnish.config.resolve import resolve
from burnish.models.vit.network import VisionTransformer
from burnish.recipes.dino.task import Schedules, peak_lr
from tests.models.vit.small import small_vit
from tests.recipes.dino.by_hand import one_step, pretrained, staged

ROUNDING = {"atol": 1e-4, "rtol": 1e-4}


def test_tiny_uses_every_loss_and_trains_every_tensor(images):
    total, gradients, metrics = one_step(staged(images))
    torch.testing.assert_close(
        total, metrics["dino"] + 0.25 * metrics["ibot"] + 0.1 * metrics["koleo"] + metrics["gram"]
    )
    assert all(metrics[name] != 0 for name in ("dino", "ibot", "koleo", "gram"))
    assert all(name.startswith("student.") and gradient.any() for name, gradient in gradients.items())


def test_micro_batches_change_neither_the_gradient_nor_the_queues(images):
    whole, split = staged(images), staged(images)
    torch.testing.assert_close(one_step(split, [0, 1, 4, split.batches.size(0)])[:2], one_step(whole)[:2], **ROUNDING)
    for stage in (whole, split):
        stage.task.after_step(0)
    torch.testing.assert_close(split.task.state_dict(), whole.task.state_dict())


@pytest.mark.parametrize("share", [1, 0.5])
def test_finishing_only_the_needed_rows_changes_no_gradient(images, share, monkeypatch):
    spared = one_step(staged(images, {"crops.token_share": share}))
    monkeypatch.setattr(VisionTransformer, "_rows", lambda self, spans, needed: None)
    torch.testing.assert_close(spared[:2], one_step(staged(images, {"crops.token_share": share}))[:2], **ROUNDING)


@pytest.mark.parametrize("positions", [{}, {"pos_embed_grid": 4}])
def test_the_student_sees_only_the_kept_patches_each_at_its_own_place(positions):
    model, pixels, kept = (
        small_vit(patch_size=8, **positions).eval(),
        torch.randn(2, 3, 32, 32),
        torch.tensor([1, 6, 15]),
    )
    other = torch.randn_like(pixels)
    for place in kept.tolist():
        where = ..., slice(place // 4 * 8, place // 4 * 8 + 8), slice(place % 4 * 8, place % 4 * 8 + 8)
        other[where] = pixels[where]
    torch.testing.assert_close(model(other, kept=kept), model(pixels, kept=kept))
    order = torch.randperm(16)
    torch.testing.assert_close(model(pixels, kept=order).patches, model(pixels).patches[:, order], **ROUNDING)


def test_the_teacher_and_the_queue_move_after_a_step(images):
    stage = staged(images, {"teacher.momentum": [0.75, 0.75]})
    task, old = stage.task, {name: tensor.clone() for name, tensor in stage.task.state_dict().items()}
    one_step(stage)
    batch = stage.batches.load(0, 0, stage.batches.size(0))
    newest = task.teacher.dino_head(task.teacher.backbone(task.teacher.pixels.normalised(batch["global_crops"])).cls)
    for param in task.student.parameters():
        param.data += 1
    task.after_step(0)
    for name, student in task.student.named_parameters():
        torch.testing.assert_close(task.teacher.get_parameter(name), 0.75 * old[f"teacher.{name}"] + 0.25 * student)
    torch.testing.assert_close(task.dino_targets.queue, torch.cat([old["dino_targets.queue"][len(newest) :], newest]))
    torch.testing.assert_close(task.student.dino_head.last_layer.weight.norm(dim=1), torch.ones(16))
    assert task.student.training and not task.teacher.training and not task.gram_teacher.training


def test_the_gram_teacher_is_replaced_on_schedule(images):
    gram = {"gram.start_share": 0.2, "gram.refresh_every": 2, "gram.refreshes": 2}
    task, replaced = staged(images, {"train.max_steps": 10, **gram}).task, []
    for step in range(10):
        task.student.backbone.cls_token.data += 1
        task.after_step(step)
        if torch.equal(task.gram_teacher.cls_token, task.teacher.backbone.cls_token):
            replaced.append(step + 1)
    assert replaced == [2, 4, 6]


def test_the_gram_teacher_sees_the_students_crops_without_their_colour_changes(images):
    plain = {"crops.jitter_probability": 0, "crops.greyscale_probability": 0, "crops.solarise_probability": 0}
    plain |= {"crops.blur_probability": [0, 0, 0], "gram.size": 32, "crops.upright": False, "crops.token_share": 1}
    stage = staged(images, plain)
    batch = stage.batches.load(0, 2, 6)
    assert torch.equal(batch["gram_crops"], batch["global_crops"][batch["gram_rows"]])
    assert batch["gram_rows"].tolist() == (~batch["mask"].any(1)).nonzero()[:, 0].tolist()
    assert one_step(stage)[2]["gram"] < 1e-10
    coloured = staged(images, plain | {"crops.jitter_probability": 1})
    assert one_step(coloured)[2]["gram"] > 1e-6


def test_mixed_resolutions_give_all_of_a_step_one_size(images):
    stage = staged(images, {"crops.mixed": [[32, 16, 48, 3], [48, 8, 64, 1]], "gram.crops": "all"})

    def sides(step, start):
        batch = stage.batches.load(step, start, start + 1)
        return tuple(batch[crops].shape[-1] for crops in ("global_crops", "local_crops", "gram_crops"))

    drawn = [sides(step, 0) for step in range(40)]
    assert drawn == [sides(step, 3) for step in range(40)]
    assert 24 <= drawn.count((32, 16, 48)) == 40 - drawn.count((48, 8, 64)) <= 36
    assert one_step(stage, step=drawn.index((48, 8, 64)))[0].isfinite()


def test_distillation_learns_from_a_frozen_larger_teacher_without_masking_the_student(images, tmp_path):
    stage = staged(images, {"teacher.distil_from": pretrained(tmp_path / "large", embed_dim=48), "train.max_steps": 30})
    task, optimiser = stage.task, torch.optim.Adam(stage.task.student.parameters(), 3e-3)
    large = {name: tensor.clone() for name, tensor in task.frozen.teacher.state_dict().items()}
    losses = []
    for step in range(15):
        _, gradients, metrics = one_step(stage)
        losses.append(metrics["dino"])
        optimiser.step()
        task.after_step(step)
    assert losses[-1] < 0.8 * losses[0]
    assert "student.backbone.mask_token" not in gradients
    torch.testing.assert_close(task.frozen.teacher.state_dict(), large, atol=0, rtol=0)
    assert not any(48 in tensor.shape for tensor in task.state_dict().values())


def test_heads_that_come_with_a_checkpoint_are_kept(images, tmp_path):
    earlier = staged(images, {"seed": 5, "dino.hidden": [24], "dino.prototypes": 40}).task.teacher
    torch.save({"teacher": earlier.state_dict()}, tmp_path / "teacher.pth")
    student = staged(images, {"model": str(tmp_path / "teacher.pth")}).task.student
    torch.testing.assert_close(student.state_dict(), earlier.state_dict(), atol=0, rtol=0)


def test_learning_rates_and_decay_by_layer(images):
    changes = {"train.layer_decay": 0.5, "train.patch_embed_lr_scale": 0.2, "train.freeze_prototypes_share": 0.5}
    task = staged(images, changes | {"train.head_lr_scale": 3}).task
    names = {param: name for name, param in task.student.named_parameters()}

    def at_start(scale):
        return scale(0) if callable(scale) else scale

    found = {
        names.pop(param): (at_start(group.lr_scale), at_start(group.decay_scale), group.clip_with)
        for group in task.param_groups()
        for param in group.params
    }
    assert not names
    assert {name: found[name] for name in EXPECTED_GROUPS} == EXPECTED_GROUPS


EXPECTED_GROUPS = {
    "backbone.patch_embed.proj.weight": (0.025, 1, "backbone"),
    "backbone.cls_token": (0.125, 1, "backbone"),
    "backbone.blocks.0.attn.qkv.weight": (0.25, 1, "backbone"),
    "backbone.blocks.1.ls1.gamma": (0.5, 0, "backbone"),
    "backbone.norm.weight": (1, 0, "backbone"),
    "dino_head.mlp.0.bias": (3, 0, "dino_head"),
    "ibot_head.last_layer.weight": (0, 1, "ibot_head"),
}


def test_scratch_has_the_papers_schedules():
    gram = {"gram.weight": 2, "gram.start_share": 0.8, "gram.ramp_steps": 1000, "gram.local_weight": 0.5}
    settings = resolve("dino", "scratch", overrides=gram)
    schedules = Schedules(settings.method, settings.train, 125_000)
    assert peak_lr(settings.train, 2048) == pytest.approx(5.66e-3, rel=1e-3)
    assert [schedules.temperature(step) for step in (0, 18_750, 37_500, 99_000)] == pytest.approx(
        [0.04, 0.055, 0.07, 0.07]
    )
    assert [schedules.momentum(step) for step in (0, 62_500, 125_000)] == pytest.approx([0.992, 0.996, 1])
    assert 0.04 * schedules.decay_scale(31_250) == pytest.approx(0.4 - 0.36 * (1 + math.sqrt(0.5)) / 2)
    assert [schedules.prototype_lr_scale(step) for step in (1249, 1250)] == [0, 1]
    late = [(schedules.gram_weight(step), schedules.local_weight(step)) for step in (99_999, 100_500, 101_000)]
    assert late == [(0, 1), (1, 0.75), (2, 0.5)]


def test_a_step_in_bf16_stays_close_to_fp32(images):
    stage = staged(images)
    batch = stage.batches.load(0, 0, stage.batches.size(0))
    with torch.autocast("cpu", torch.bfloat16):
        stage.task.prepare([batch], 0)
        total = stage.task(batch, 0).total / stage.batches.size(0)
    total.backward()
    rough = stage.task.student.backbone.blocks[0].attn.qkv.weight.grad.flatten().clone()
    exact, gradients, _ = one_step(stage)
    assert total.item() == pytest.approx(exact.item(), rel=0.05)
    assert (
        functional.cosine_similarity(rough, gradients["student.backbone.blocks.0.attn.qkv.weight"].flatten(), 0) > 0.9
    )
