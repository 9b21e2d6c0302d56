import torch
import torch.nn.functional as F

from burnish.losses import token_losses


def test_losses_and_gradients_are_those_of_cross_entropy():
    torch.manual_seed(0)
    states, head = (torch.randn(rows, 8).mul(4).requires_grad_() for rows in (6, 30))
    labels, weights = torch.randint(30, (6,)), torch.rand(6)
    ours, plain = token_losses(states, head, labels), F.cross_entropy(states @ head.T, labels, reduction="none")
    assert plain.max() > 50, "the case must reach the floor on probabilities"
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, (states, head)) for losses in (ours, plain)))
