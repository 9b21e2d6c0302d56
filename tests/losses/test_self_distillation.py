import pytest
import torch

from burnish import losses
from burnish.losses import dino_loss, ibot_loss, sinkhorn_bias


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def cross_entropy(target, logits):
    return -(target * logits.softmax(0).log()).sum()


@pytest.mark.parametrize(("rows", "scale"), [(1, 1), (7, 1), (40, 5), (40, 120)])
def test_sinkhorn_knopp_follows_its_formula_even_where_float32_would_overflow(rows, scale, monkeypatch):
    monkeypatch.setattr(losses, "_ROWS_AT_A_TIME", 16)
    logits = random(rows, 6) * scale
    expected = logits.double().exp()
    expected /= expected.sum()
    for _ in range(3):
        expected /= expected.sum(0, keepdim=True) * 6
        expected /= expected.sum(1, keepdim=True) * rows
    targets = (logits + sinkhorn_bias(logits, lambda part: part)).softmax(1)
    torch.testing.assert_close(targets, (expected * rows).float(), atol=1e-4, rtol=0)


def test_dino_loss_is_the_weighted_mean_over_pairs_of_different_crops():
    logits, targets = random(3, 2 + 8, 5), random(3, 2, 5).softmax(2)
    for loss, student, teacher in zip(dino_loss(logits, targets, local_weight=0.5), logits, targets):
        on_global = (cross_entropy(teacher[0], student[1]) + cross_entropy(teacher[1], student[0])) / 2
        on_local = sum(cross_entropy(target, crop) for target in teacher for crop in student[2:]) / 16
        torch.testing.assert_close(loss, on_global / 9 + 0.5 * on_local * 8 / 9)


def test_ibot_loss_counts_each_masked_crop_once():
    mask = torch.tensor([[True, True, False, True], [False] * 4, [False, True, False, False]])
    logits, targets = random(4, 5), random(4, 5).flip(0).softmax(1)
    each = [cross_entropy(target, row) for target, row in zip(targets, logits)]
    torch.testing.assert_close(ibot_loss(logits, targets, mask), sum(each[:3]) / 3 + each[3])
    assert ibot_loss(logits[:0], targets[:0], mask[1:2]) == 0
