import math

import pytest
import torch
from torch.nn import functional

from burnish import losses
from burnish.losses import dino_loss, gram_loss, ibot_loss, info_nce, koleo_loss, same_key, sinkhorn_bias, token_losses


def test_token_losses_and_gradients_are_those_of_cross_entropy():
    torch.manual_seed(0)
    states, head = (torch.randn(rows, 8).mul(4).requires_grad_() for rows in (6, 30))
    labels, weights = torch.randint(30, (6,)), torch.rand(6)
    ours, plain = (
        token_losses(states, head, labels),
        functional.cross_entropy(states @ head.T, labels, reduction="none"),
    )
    assert plain.max() > 50, "the case must reach the floor on probabilities"
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, (states, head)) for losses in (ours, plain)))


def test_info_nce_is_the_formula_written_out():
    torch.manual_seed(0)
    predictions, targets = torch.randn(2, 5, 8)
    images, texts = [0, 0, 1, 2, 3], [0, 1, 2, 2, 3]
    scores = [[10 * functional.cosine_similarity(p, y, dim=0).item() for y in targets] for p in predictions]
    expected = []
    for i in range(5):
        right = [j for j in range(5) if images[i] == images[j] or texts[i] == texts[j]]
        directions = scores[i], [row[i] for row in scores]
        terms = [math.log(sum(map(math.exp, side))) - side[j] for side in directions for j in right]
        expected.append(sum(terms) / len(terms))
    found = info_nce(predictions, targets, 10.0, same_key(torch.tensor(images), torch.tensor(texts)))
    assert found.tolist() == pytest.approx(expected, rel=1e-5)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def cross_entropy(target, logits):
    return -(target * logits.softmax(0).log()).sum()


@pytest.mark.parametrize(("rows", "scale"), [(1, 1), (7, 1), (40, 5), (40, 120)])
def test_sinkhorn_knopp_follows_its_formula_even_where_float32_would_overflow(rows, scale, monkeypatch):
    monkeypatch.setattr(losses, "_SINKHORN_ROWS_AT_A_TIME", 16)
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


def test_koleo_of_three_points_on_a_circle():
    angles = torch.tensor([0.0, 0.5, 2.0])
    points = torch.stack([angles.cos(), angles.sin()], dim=1) * torch.tensor([[1.0], [5.0], [0.2]])
    chords = [2 * math.sin(gap / 2) for gap in (0.5, 0.5, 1.5)]
    assert koleo_loss(points).item() == pytest.approx(-sum(map(math.log, chords)) / 3, rel=1e-5)


@pytest.mark.parametrize("rows", [1, 4])
def test_koleo_of_one_row_or_copies_of_it_stays_finite(rows):
    vectors = torch.ones(rows, 3, requires_grad=True)
    loss = koleo_loss(vectors)
    loss.backward()
    assert loss.isfinite() and vectors.grad.isfinite().all()


def test_gram_loss_is_the_mean_squared_difference_of_cosines():
    student, teacher = torch.randn(2, 4, 6), torch.randn(2, 4, 3)
    for loss, ours, theirs in zip(gram_loss(student, teacher), student, teacher):
        differences = [
            torch.cosine_similarity(ours[i], ours[j], dim=0) - torch.cosine_similarity(theirs[i], theirs[j], dim=0)
            for i in range(4)
            for j in range(4)
        ]
        torch.testing.assert_close(loss, torch.stack(differences).square().mean())


def test_a_larger_gram_teacher_is_resized_before_it_is_normalised_and_features_may_turn():
    grid = torch.randn(2, 5, 6, 6) * torch.rand(2, 1, 6, 6)
    shrunk = functional.interpolate(grid, size=(4, 4), mode="bicubic").flatten(2).transpose(1, 2)
    rotation = torch.linalg.qr(torch.randn(5, 5)).Q
    assert gram_loss(shrunk @ rotation, grid.flatten(2).transpose(1, 2)).max() < 1e-10
