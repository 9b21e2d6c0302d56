"""A linear classifier on frozen embeddings."""

import torch
from torch import Tensor
from torch.nn import functional

_PENALTY = 10.0  # times half the squared weights, against the summed loss: scikit-learn's C = 0.1
_ITERATIONS = 100


def linear_predictions(queries: Tensor, bank: Tensor, bank_labels: Tensor) -> Tensor:
    """Each query's class, by a logistic regression on the standardised bank. Nothing is tuned on the queries."""
    mean, spread = bank.mean(0), bank.std(0, correction=0).clamp_min(1e-6)
    bank, classes = (bank - mean) / spread, int(bank_labels.max()) + 1
    weight, bias = bank.new_zeros(classes, bank.shape[1]).requires_grad_(), bank.new_zeros(classes).requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(functional.linear(bank, weight, bias), bank_labels)
        value = value + _PENALTY * weight.square().sum() / (2 * len(bank))
        value.backward()
        return value

    optimiser.step(loss)
    return functional.linear((queries - mean) / spread, weight.detach(), bias.detach()).argmax(1)
