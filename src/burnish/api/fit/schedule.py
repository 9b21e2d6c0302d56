"""Whether a user's scheduler moves with each step or each epoch, where they have not said."""

from typing import Any, Literal

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from burnish import console
from burnish.errors import InputError


def choose_scheduler_step(scheduler: Any, epochs: int | None, epoch_steps: int | None) -> Literal["epoch", "step"]:
    """Each epoch, unless the scheduler is of a kind that counts steps and its length does not say otherwise."""
    name, steps = type(scheduler).__name__, epochs * epoch_steps if epochs and epoch_steps else None
    parts = getattr(scheduler, "_schedulers", [scheduler])
    length = _length(scheduler)
    if not any(map(_counts_steps, parts)):
        if length and steps and length >= steps > (epochs or 0):
            console.warn(
                f"{name} spans {length:,} moves, and moves once in each of {epochs:,} epochs. If it counts steps, pass "
                'scheduler_step="step". If this is meant, pass scheduler_step="epoch".'
            )
        return "epoch"
    if length and _fits_epochs(scheduler, length, epochs, epoch_steps):
        console.say(f'{name} spans only {length:,} moves, so it moves once an epoch. Or pass scheduler_step="step".')
        return "epoch"
    if isinstance(scheduler, OneCycleLR) and length and steps and length < steps:
        raise InputError(
            f"OneCycleLR spans {length:,} moves, and training has {steps:,} steps in {epochs:,} epochs. "
            f'Give it total_steps={steps}, or pass scheduler_step="epoch".'
        )
    spans = f", over {length:,} steps of which training has {steps:,}" if length and steps and length != steps else ""
    console.say(f'{name} moves with each step{spans}. Or pass scheduler_step="epoch".')
    return "step"


def _counts_steps(scheduler: Any) -> bool:
    """torch's cycles, the schedules of transformers, and those of timm that were made for it."""
    is_cycle = isinstance(scheduler, OneCycleLR | CyclicLR)
    return is_cycle or "num_warmup_steps" in _arguments(scheduler) or not getattr(scheduler, "t_in_epochs", True)


def _length(scheduler: Any) -> int | None:
    """The moves of its whole course, or of one cycle, where it has such a thing."""
    lengths = [getattr(scheduler, name, None) for name in ("total_steps", "total_size", "T_max", "total_iters")]
    return next((int(length) for length in (*lengths, _arguments(scheduler).get("num_training_steps")) if length), None)


def _arguments(scheduler: Any) -> dict[str, Any]:
    """transformers makes a `LambdaLR` of a partial function."""
    return getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})


def _fits_epochs(scheduler: Any, length: int, epochs: int | None, epoch_steps: int | None) -> bool:
    """A `Trainer` does not know its epochs, and some loaders do not know their length."""
    if epochs:
        return length**2 <= epochs**2 * (epoch_steps or 1)  # nearer to the epochs than to the steps, as a ratio
    if not epoch_steps:
        return False
    return length % epoch_steps != 0 if isinstance(scheduler, OneCycleLR) else length < epoch_steps
