"""From metrics to findings. Each rule asks for more than one sign, since a false alarm teaches people to ignore all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from torch import Tensor

from burnish.engine.logger import Finding
from burnish.engine.monitors.statistics import Activations
from burnish.engine.task import Probe

_WINDOW, _ENOUGH_STEPS, _EARLY_STEPS = 100, 15, 10
_STEPS_TIMED = 12


class Matrix(NamedTuple):
    """A weight matrix in one step."""

    name: str
    gradient: float
    """The gradient's root mean square."""
    movement: float | None
    """The update's root mean square, if it was measured."""


@dataclass
class Symptoms:
    """The fields are the rules' memory, which checkpoints hold."""

    early_losses: list[float] = field(default_factory=list)
    early_norms: list[float] = field(default_factory=list)
    recent_losses: list[float] = field(default_factory=list)
    usual_count: float = 0.0
    validations: list[tuple[float, float | None]] = field(default_factory=list)
    peak_spread: float = 0.0
    peak_rank: float = 0.0
    faint_before: bool = False
    waits: list[tuple[float, float]] = field(default_factory=list)

    def in_step(self, loss: float, norm: float, count: int, steepest: Callable[[], str | None]) -> Finding | None:
        finding = self._growth(loss, norm, steepest)
        if count >= self.usual_count / 2:  # a small leftover batch is noisy by nature
            finding = finding or self._spike(loss, steepest)
            self.recent_losses.append(loss)
            del self.recent_losses[:-_WINDOW]
        self.usual_count += 0.2 * (count - self.usual_count)
        if len(self.early_losses) < _EARLY_STEPS:
            self.early_losses.append(loss)
            self.early_norms.append(norm)
        return finding

    def _growth(self, loss: float, norm: float, steepest: Callable[[], str | None]) -> Finding | None:
        if norm < 1000 or not self.early_norms:
            return None
        start = median(self.early_norms[:3])
        if norm < 1000 * start or loss < self.early_losses[0] + abs(self.early_losses[0]):
            return None
        layer = steepest()
        return Finding(
            "exploding_gradients",
            f"Gradients are exploding: their norm has grown from {start:.3g} to {norm:.3g}, and the loss with it. "
            f'The largest is that of "{layer}".',
            "Lower the learning rate, warm it up for longer, or clip the gradients.",
            layer,
        )

    def _spike(self, loss: float, steepest: Callable[[], str | None]) -> Finding | None:
        recent = self.recent_losses
        if len(recent) < _ENOUGH_STEPS or loss <= recent[-1] or loss <= max(recent[-_ENOUGH_STEPS:]):
            return None
        usual = median(recent)
        # Early losses are high and falling, so the upper edge leaves out the first quarter.
        edge = max(recent[len(recent) // 4 :])
        gained = abs(median(self.early_losses) - usual)
        if loss - usual <= max(6 * (edge - usual), abs(usual), gained):
            return None
        layer = steepest()
        return Finding(
            "loss_spike",
            f'The loss spiked to {loss:.4g}, from about {usual:.4g}. The largest gradient is that of "{layer}".',
            "Look for bad samples in that batch. If spikes recur, lower the learning rate or clip the gradients.",
            layer,
        )

    def dead_layer(self, activations: Activations) -> Finding | None:
        for name, (units, positions) in activations.rectified.items():
            dead = activations.layers[name]["dead"]
            # Wide layers of healthy models are sparse, so a share alone proves nothing.
            if units >= 8 and positions >= 8 and dead >= 0.9 and (1 - dead) * units < 16:
                return Finding(
                    "dead_layer",
                    f'"{name}" is dead: {round(dead * units)} of its {units} units are silent on every probed sample.',
                    "Lower the learning rate, check the first weights and the inputs, or use a leaky activation.",
                    name,
                )
        return None

    def in_gradients(self, step: int, matrices: list[Matrix], activations: Activations | None) -> Finding | None:
        """`matrices` run from the input to the loss."""
        if len(matrices) < 2:
            return None
        return self._vanishing(step, matrices) or self._amplified(matrices, activations)

    def _vanishing(self, step: int, matrices: list[Matrix]) -> Finding | None:
        strongest = max(matrices, key=lambda matrix: matrix.gradient)
        fastest = max(matrix.movement or 0.0 for matrix in matrices)

        def is_faint(matrix: Matrix) -> bool:
            # Adam makes up for a small gradient until it nears epsilon, so a layer that still moves is learning.
            stuck = matrix.gradient < 1e-10 or (matrix.movement is not None and matrix.movement < 1e-3 * fastest)
            return stuck and matrix.gradient < min(1e-7, 1e-4 * strongest.gradient)

        # An exact zero has other causes, such as a layer that starts at zero.
        faint = is_faint(matrices[0]) and any(is_faint(matrix) and matrix.gradient > 0 for matrix in matrices)
        lasting, self.faint_before = faint and self.faint_before and step >= 5, faint
        if not lasting:
            return None
        first = matrices[0]
        return Finding(
            "vanishing_gradients",
            f'Gradients vanish on their way to "{first.name}": they are about {first.gradient:.1e} there, '
            f'against {strongest.gradient:.1e} in "{strongest.name}", so the first layers do not learn.',
            "Add residual connections or normalisation, replace saturating activations, or use fewer layers.",
            first.name,
        )

    def _amplified(self, matrices: list[Matrix], activations: Activations | None) -> Finding | None:
        """A model whose layers amplify the signal explodes from its first step, so there is no growth to see."""
        strongest = max(matrices, key=lambda matrix: matrix.gradient)
        deviations = [layer["std"] for layer in activations.layers.values()] if activations else [1.0]
        forward = bool(deviations) and deviations[-1] > 1e3 * max(deviations[0], 1.0)
        backward = matrices[0].gradient > 1e4 * matrices[-1].gradient > 0
        if strongest.gradient < 1e3 or not (forward or backward):
            return None
        return Finding(
            "exploding_gradients",
            f'Gradients are exploding: the layers amplify them to {strongest.gradient:.1e} in "{strongest.name}".',
            "Start from smaller weights, add normalisation, or clip the gradients.",
            strongest.name,
        )

    def collapse(self, metrics: dict[str, float], probe: Probe) -> Finding | None:
        spread, rank = metrics["spread"], metrics["rank"]
        self.peak_spread, self.peak_rank = max(self.peak_spread, spread), max(self.peak_rank, rank)
        # Outputs that follow numeric targets have those targets' rank, however low.
        nearly_one = 0.0 if isinstance(probe.target, Tensor) else min(2.0, 0.2 * self.peak_rank)
        least_rank = max(nearly_one, probe.least_rank_share * self.peak_rank)
        if spread < min(0.05, 0.15 * self.peak_spread) or rank < least_rank:
            return Finding(
                "collapse",
                f"The embeddings have collapsed, so that different samples look alike: their spread went from "
                f"{self.peak_spread:.2g} to {spread:.2g}, and their rank from {self.peak_rank:.1f} to {rank:.1f}.",
                "Lower the learning rate, and check that the loss pushes different samples apart.",
            )
        return None

    def overfitting(self, metrics: dict[str, float], metric: str, training_loss: float | None) -> Finding | None:
        """Judged by the validation loss where there is one, and otherwise by the headline, in percent."""
        name, sign = ("loss", 1) if "loss" in metrics else (metric, -1)
        self.validations.append((sign * metrics[name], training_loss))
        errors = [error for error, _ in self.validations]
        best = errors.index(min(errors))
        losses = [loss for _, loss in self.validations[best:] if loss is not None]
        if len(errors) - best <= 3 or len(losses) < 2:
            return None
        if name == "loss":  # near zero, a few hard samples move it by a multiple of itself
            margin = max(0.2 * abs(errors[best]), 0.15 * (max([errors[0], *self.early_losses[:1]]) - errors[best]))
        else:
            margin = max(0.1 * abs(errors[best]), 3.0)
        if not (min(errors[-3:]) > errors[best] + margin and losses[-1] < losses[0] - 0.2 * abs(losses[0])):
            return None
        return Finding(
            "overfitting",
            f"The model is overfitting: validation {name} has gone from {sign * errors[best]:.4g} to "
            f"{metrics[name]:.4g}, while the training loss fell from {losses[0]:.4g} to {losses[-1]:.4g}.",
            "Use the best checkpoint. Train for less long, add data or augmentation, or raise the weight decay.",
        )

    def starving(self, waited: float, seconds: float, allowed_share: float, advice: str) -> Finding | None:
        self.waits.append((waited, seconds))
        if len(self.waits) < _STEPS_TIMED:
            return None
        steps, self.waits = sorted(self.waits)[:-2], []  # a hiccup or two is no pattern
        waited, seconds = map(sum, zip(*steps))
        if waited < 0.008 * len(steps) or waited < allowed_share * seconds:
            return None
        message = (
            f"The loop waits for data {waited / seconds:.0%} of the time, {1000 * waited / len(steps):.0f} ms a step."
        )
        return Finding("waiting_for_data", message, advice)
