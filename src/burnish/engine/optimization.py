"""An optimizer with its schedule: the AdamW that recipes use, or a user's own."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from burnish.checkpoints import in_memory
from burnish.config.shared import TrainSettings
from burnish.engine.task import ParamGroup
from burnish.errors import InputError


def lr_share(step: int, steps: int, train: TrainSettings) -> float:
    """The learning rate of update `step` (from 0), as a share of the peak. No update is wasted at a rate of zero."""
    warmup = round(train.warmup_share * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}[train.schedule]
    return train.final_lr_share + (1 - train.final_lr_share) * left


class Optimization:
    """The loop tells it what has happened, and it moves the learning rate."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def before_step(self, step: int) -> None: ...

    def after_step(self, applied: bool) -> None: ...

    def after_epoch(self, epochs_done: int) -> None: ...

    def after_validation(self, metrics: dict[str, float], epochs_done: int) -> None:
        """Where nothing is validated, `metrics` has the epoch's training loss."""

    def rates(self) -> dict[str, Any]:
        groups = self.optimizer.param_groups
        return {str(group.get("name", index)): group["lr"] for index, group in enumerate(groups) if "lr" in group}

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` may still lie in a checkpoint's files. Each rank reads the rows that it holds."""
        present = self.optimizer.param_groups
        params = dict(enumerate(param for group in present for param in group["params"]))
        stored = {key: in_memory(held) for key, held in state["optimizer"].items() if key != "state"}
        if "state" in state["optimizer"]:
            stored["state"] = {at: in_memory(held, params.get(at)) for at, held in state["optimizer"]["state"].items()}
        self.optimizer.load_state_dict(stored)
        for loaded, before in zip(self.optimizer.param_groups, present):
            loaded.update({key: value for key, value in before.items() if key not in loaded})


class ScheduledAdamW(Optimization):
    """Rates and decay are functions of the step, so the schedule has no state."""

    def __init__(self, groups: list[ParamGroup], train: TrainSettings, steps: int) -> None:
        self.groups, self.train, self.steps = [group for group in groups if group.params], train, steps
        described = [
            {"params": group.params, "name": group.name, "clip_with": group.clip_with} for group in self.groups
        ]
        super().__init__(torch.optim.AdamW(described, lr=train.lr, betas=train.betas, fused=True))

    def before_step(self, step: int) -> None:
        lr = self.train.lr * lr_share(step, self.steps, self.train)
        for group, values in zip(self.groups, self.optimizer.param_groups):
            values["lr"] = lr * _at(group.lr_scale, step)
            values["weight_decay"] = self.train.weight_decay * _at(group.decay_scale, step)


def _at(scale: float | Callable[[int], float], step: int) -> float:
    return float(scale(step) if callable(scale) else scale)


def plateau_mode(scheduler: Any) -> str | None:
    """Whether a scheduler that follows a metric wants its "min" or its "max". None for any other scheduler."""
    inner = getattr(scheduler, "lr_scheduler", scheduler)  # timm's wraps torch's
    follows_metric = isinstance(inner, ReduceLROnPlateau) or required_arguments(inner) == ["metrics"]
    return getattr(inner, "mode", "min") if follows_metric else None


def required_arguments(scheduler: Any) -> list[str]:
    """Those of its `step`: none for most of torch's, and the epoch for timm's."""
    parameters = inspect.signature(scheduler.step).parameters.values() if hasattr(scheduler, "step") else []
    return [each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]


class OwnOptimization(Optimization):
    """A user's optimizer and scheduler. `plateau_metric` is the one that a plateau scheduler watches."""

    def __init__(
        self, optimizer: Optimizer, scheduler: Any, plateau_metric: str, outside: Sequence[Tensor] = ()
    ) -> None:
        """`outside` are the optimizer's tensors that no module of the task holds. They are saved here."""
        super().__init__(optimizer)
        self.outside = outside
        self.scheduler, self.plateau_metric = scheduler, plateau_metric
        self._takes_count = required_arguments(scheduler) == ["epoch"]
        self._counts_updates = not getattr(scheduler, "t_in_epochs", True)
        self._every = ""

    def move_scheduler(self, every: str) -> None:
        """From now on, with each "step" or each "epoch". One that follows a metric moves with each validation."""
        if self.scheduler is not None:
            self._every = "plateau" if plateau_mode(self.scheduler) else "step" if self._counts_updates else every

    def move_to(self, others: Mapping[Any, Any], *, keep_state: bool) -> None:
        """Let the optimizer work on `others[param]` in place of each of its parameters."""
        states = dict(self.optimizer.state) if keep_state else {}
        self.optimizer.state.clear()
        for group in self.optimizer.param_groups:
            group["params"][:] = [others.get(param, param) for param in group["params"]]
        for param, state in states.items():
            self.optimizer.state[others.get(param, param)] = in_memory(state, others.get(param))

    def before_step(self, step: int) -> None:
        self._step = step

    def after_step(self, applied: bool) -> None:
        if self._every == "step" and applied:
            self._move(self._step + 1)
        elif self._every == "step":  # a skipped step keeps its place in the schedule, which torch takes for a mistake
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of")
                self._move(self._step + 1)

    def after_epoch(self, epochs_done: int) -> None:
        if self._every == "epoch":
            self._move(epochs_done)

    def after_validation(self, metrics: dict[str, float], epochs_done: int) -> None:
        if self._every == "plateau" and self.plateau_metric in metrics:
            self._move(epochs_done, metrics[self.plateau_metric])

    def _move(self, count: int, *metric: float) -> None:
        """timm's schedulers are told how far training has come, where the others count for themselves."""
        if self._counts_updates:
            self.scheduler.step_update(count)
        elif self._takes_count:
            self.scheduler.step(count, *metric)
        else:
            self.scheduler.step(*metric)

    def state_dict(self) -> dict[str, Any]:
        has_state = hasattr(self.scheduler, "state_dict")
        own = {"outside": {at: tensor.detach() for at, tensor in enumerate(self.outside)}}
        return super().state_dict() | own | ({"scheduler": self.scheduler.state_dict()} if has_state else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, present = len(state["optimizer"].get("param_groups", ())), len(self.optimizer.param_groups)
        if saved and saved != present:
            raise InputError(
                f"The run's optimizer had {saved} parameter groups, and this one has {present}. "
                "Add the same groups before you resume."
            )
        for at, tensor in enumerate(self.outside):
            tensor.data.copy_(in_memory(state["outside"][at]))
        if "scheduler" in state:
            self.scheduler.load_state_dict(in_memory(state["scheduler"]))
        super().load_state_dict(state)
