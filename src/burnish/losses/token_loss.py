"""Cross-entropy over a vocabulary, with the head's matrix product inside it, so that the logits exist only once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Smaller probabilities add nothing to a sum in fp32, and as subnormal numbers they slow a CPU's matrix products.
_LOG_OF_NEGLIGIBLE = -50.0


def token_losses(states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy(states @ head.T, labels, reduction="none")`, for (tokens, width) and (vocabulary, width)."""
    return _TokenLosses.apply(states, head, labels)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        device = states.device.type
        if torch.is_autocast_enabled(device):
            states, head = (part.to(torch.get_autocast_dtype(device)) for part in (states, head))
        logits = (states @ head.T).to(torch.promote_types(states.dtype, torch.float32))
        log_probabilities = torch.log_softmax(logits, 1, out=logits)
        rows = torch.arange(len(labels), device=labels.device)
        losses = -log_probabilities[rows, labels]
        if any(ctx.needs_input_grad):
            grad_logits = log_probabilities.clamp_(min=_LOG_OF_NEGLIGIBLE).exp_()
            grad_logits[rows, labels] -= 1
            ctx.save_for_backward(states, head, grad_logits.to(states.dtype))
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # Each token's weight goes onto the narrow side of the two products.
        states, head, grad_logits = ctx.saved_tensors
        return (grad_logits @ head) * grad[:, None], grad_logits.T @ (states * grad[:, None]).to(states.dtype), None
