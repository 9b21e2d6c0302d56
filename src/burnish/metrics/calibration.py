"""Making a classifier's probabilities mean what they say, and measuring how far they do."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_BINS, _FOLDS = 10, 5
_LARGEST_LOG_SCALE = 12.0
_FEWEST_FOR_A_THRESHOLD = 5
_PULL = 0.5  # towards the scale that all labels share, which is all that a label with few examples can go by


@dataclass(frozen=True)
class Calibration:
    """`scale * logits + shift`, which a linear head can absorb. Each tensor has a value for each class.

    With one label an image the scale is one inverse temperature (Guo et al., 2017). With several, each label has its
    own scale and shift (Platt, 1999), and a threshold. Neither changes which class or which image ranks first.
    """

    scale: Tensor
    shift: Tensor
    thresholds: Tensor
    several: bool

    def probabilities(self, logits: Tensor) -> Tensor:
        return probabilities(self.scale * logits + self.shift, self.several)


def probabilities(logits: Tensor, several: bool) -> Tensor:
    return logits.sigmoid() if several else logits.softmax(dim=1)


def calibrate(logits: Tensor, targets: Tensor, smoothing: float = 0.0, *, held_out: bool = True) -> Calibration:
    """`targets` are class numbers, where -1 is left out, or else a row of 0 and 1 for each example.

    Targets are softened by one example's worth, so that a model without a mistake is not called infinitely sure.
    Nor can a few mistakes make all scores equal.
    """
    several, classes = targets.ndim == 2, logits.shape[1]
    if not several:
        logits, targets = logits[targets >= 0], targets[targets >= 0]
    scale, shift, thresholds = torch.ones(classes), torch.zeros(classes), torch.full((classes,), 0.5)
    if len(logits) and logits.isfinite().all():
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            scale, shift = _platt(logits, targets, held_out) if several else _temperature(logits, targets, smoothing)
        scale = scale.clamp_min(1 / (len(logits) + 1) / logits.square().mean().sqrt().clamp_min(1))
        if several:
            thresholds = best_thresholds(probabilities(scale * logits + shift, several), targets)
    return Calibration(scale, shift, thresholds, several)


def cross_calibrated(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's probabilities and thresholds, from a calibration that was fitted without it."""
    found, thresholds = torch.empty_like(logits), torch.empty_like(logits)
    folds = torch.arange(len(logits)) % _FOLDS
    for fold in folds.unique():
        own = folds == fold
        calibration = calibrate(logits[~own], targets[~own])
        found[own], thresholds[own] = calibration.probabilities(logits[own]), calibration.thresholds
    return found, thresholds


def calibration_error(confidences: Tensor, correct: Tensor) -> float:
    """The expected calibration error in percent, over ten bins of equal width."""
    bins = (confidences * _BINS).long().clamp(0, _BINS - 1)
    gaps = torch.zeros(_BINS, dtype=torch.float64).index_add(0, bins, confidences.double() - correct.double())
    return float(100 * gaps.abs().sum() / len(confidences))


def best_thresholds(scores: Tensor, truths: Tensor) -> Tensor:
    """For each label, midway between the two scores at which a cut gives the best F1. A rare label keeps 0.5."""
    ranked, order = scores.sort(dim=0, descending=True, stable=True)
    below, positives = torch.cat([ranked[1:], torch.zeros_like(ranked[:1])]), truths.sum(dim=0)
    f1 = 2 * truths.gather(0, order).cumsum(dim=0) / (torch.arange(1, len(scores) + 1)[:, None] + positives)
    best = f1.masked_fill(ranked == below, -1).argmax(dim=0, keepdim=True)
    return torch.where(positives >= _FEWEST_FOR_A_THRESHOLD, ((ranked + below) / 2).gather(0, best)[0], 0.5)


def _temperature(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The loss is convex in the scale, so bisection finds where its slope is zero."""
    softening = max(smoothing, 1 / (len(logits) + 2))
    wanted = (1 - softening) * logits.gather(1, targets[:, None]).mean() + softening * logits.mean()
    low, high = torch.tensor(-_LARGEST_LOG_SCALE), torch.tensor(_LARGEST_LOG_SCALE)
    for _ in range(20):
        middle = (low + high) / 2
        expected = ((middle.exp() * logits).softmax(dim=1) * logits).sum(dim=1).mean()
        low, high = (low, middle) if expected > wanted else (middle, high)
    return middle.exp().repeat(logits.shape[1]), torch.zeros(logits.shape[1])


def _platt(logits: Tensor, truths: Tensor, held_out: bool) -> tuple[Tensor, Tensor]:
    """A label that all or none of the held-out examples have takes the shared scale, and no shift."""
    positives, spread = truths.sum(dim=0), logits.double().square().mean().sqrt().clamp_min(1e-6)
    soft = torch.where(truths > 0, (positives + 1) / (positives + 2), 1 / (len(truths) - positives + 2)).double()
    is_fitted = ((positives > 0) & (positives < len(truths)) | (not held_out)).double()
    log_scale, shift = (torch.zeros(logits.shape[1], dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimiser = torch.optim.LBFGS([log_scale, shift], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def scale() -> Tensor:
        return log_scale.clamp(-_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE).exp() / spread

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.binary_cross_entropy_with_logits(scale() * logits + shift, soft, is_fitted, reduction="sum")
        value = (value + _PULL * (log_scale - log_scale.mean()).square().sum()) / len(logits)
        value.backward()
        return value

    optimiser.step(loss)
    return scale().detach().float(), shift.detach().float()
