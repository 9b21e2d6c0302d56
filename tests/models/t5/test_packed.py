import pytest
import torch
import torch.nn.functional as F

from burnish.models.t5.packed import attend, dropout_mask, rms_norm


def doubles(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_rms_norm_is_torchs_with_the_right_gradient():
    values, weight = doubles((5, 7), 7)
    torch.testing.assert_close(rms_norm(values, weight, 0.01), F.rms_norm(values, [7], weight, 0.01))
    assert torch.autograd.gradcheck(lambda *parts: rms_norm(*parts, 0.01), (values, weight))


def test_attention_stays_within_each_sequence():
    queries, keys, values, bias = doubles((5, 2, 3), (7, 2, 3), (7, 2, 3), (2, 4, 4))
    expected = []
    for parts in zip(queries.split([1, 4]), keys.split([4, 3]), values.split([4, 3])):
        corner = bias[:, : len(parts[0]), : len(parts[1])]
        mixed = F.scaled_dot_product_attention(*(part.transpose(0, 1) for part in parts), corner, scale=1.0)
        expected.append(mixed.transpose(0, 1).flatten(1))
    torch.testing.assert_close(attend(queries, keys, values, bias, [1, 4], [4, 3]), torch.cat(expected))


@pytest.mark.parametrize("rate", [0.0, 0.4])
def test_attention_gradient(rate):
    def attention(*parts):
        torch.manual_seed(1)
        return attend(*parts, [1, 3], [3, 2], rate)

    assert torch.autograd.gradcheck(attention, doubles((4, 2, 2), (5, 2, 2), (5, 2, 2), (2, 3, 3)))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_in_each_quarter_of_a_draw_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    mask = dropout_mask(torch.empty(50_000, 4), rate)
    assert (mask == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert dropout_mask(torch.empty(3, 3), rate).shape == (3, 3)


def test_long_sequences_in_bf16_are_near_to_fp64():
    parts = doubles((200, 4, 64), (200, 4, 64), (200, 4, 64))
    weights, results = torch.randn(200, 256), []
    for dtype in (torch.float64, torch.bfloat16):
        rounded = [part.detach().bfloat16().to(dtype).requires_grad_() for part in parts]
        output = attend(*rounded, None, [190, 10], [190, 10])
        results.append([output, *torch.autograd.grad(output, rounded, weights.to(dtype))])
    for exact, coarse in zip(*results):
        assert (coarse - exact).norm() < 0.02 * exact.norm()
