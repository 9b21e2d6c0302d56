"""Skipped steps and divergence. A step that was not finite is run again, with a hook on every module."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from burnish import distributed
from burnish.engine import rng
from burnish.engine.checkpoints import CheckpointManager
from burnish.engine.logger import Finding
from burnish.engine.monitors.statistics import floats_in, looked_into, parameter_names
from burnish.engine.step import StepResult
from burnish.engine.strategy import Strategy
from burnish.errors import Diverged
from burnish.hardware.sharding import local

_MOST_SKIPS_IN_A_ROW = 5
_CLEAN_THE_DATA = "Clean the data."
_UNSAFE_MATHS = "a division, log or square root that meets zero or a negative number"


class DivergenceGuard:
    """Ends a run that cannot go on, and says why."""

    def __init__(self, strategy: Strategy, checkpoints: CheckpointManager) -> None:
        self.strategy, self.checkpoints = strategy, checkpoints
        self.state, self.logger = checkpoints.state, checkpoints.logger

    def after_step(self, result: StepResult) -> None:
        if result.applied:
            return
        self.logger.log("skipped", {"skipped_steps": self.state.skipped_steps})
        skips = self.state.skips_in_a_row
        if result.scale_was_too_high or (skips < _MOST_SKIPS_IN_A_ROW and self.logger.has_found("non_finite")):
            return
        finding = _diagnose(self.strategy, result)
        self.logger.find(finding)
        if skips >= _MOST_SKIPS_IN_A_ROW:
            raise self._diverged(f"{skips} steps in a row were not finite", finding.message, finding.advice)

    def before_saving(self) -> None:
        """A finite gradient can still overflow a weight, given an absurd learning rate."""
        named = self.strategy.task.named_parameters() if self.state.step else ()
        ruined = distributed.all_gather(next((name for name, param in named if _is_ruined(param)), None))
        if name := next(filter(None, ruined), None):
            raise self._diverged(f"{name} is no longer finite", "Lower the learning rate.")

    def at_end(self) -> None:
        if 0 < self.state.step == self.state.skips_in_a_row:
            raise self._diverged("no step was finite", "The warning above says why.")
        if 0 < self.state.global_step == self.state.skipped_steps:
            raise self._diverged(
                "fp16 skipped every step while it sought its loss scale", "Train for longer, or in bf16."
            )

    def _diverged(self, what: str, *diagnosis: str) -> Diverged:
        saved = self.checkpoints.steps
        kept = [f"The last checkpoint, of step {saved[-1]}, holds finite weights."] if saved else []
        return Diverged(" ".join([f"Training diverged at step {self.state.global_step}: {what}.", *diagnosis, *kept]))


def _is_ruined(param: nn.Parameter) -> bool:
    if not param.requires_grad or nn.parameter.is_lazy(param):
        return False
    values = local(param).detach()
    return not values.sum().isfinite() and not values.isfinite().all()


def _diagnose(strategy: Strategy, result: StepResult) -> Finding:
    """Every rank replays its own share, and the one that met the fault knows most."""
    findings = distributed.all_gather(_diagnose_own_share(strategy, result))
    return max(findings, key=lambda finding: (finding.advice == _CLEAN_THE_DATA, finding.layer is not None))


def _diagnose_own_share(strategy: Strategy, result: StepResult) -> Finding:
    task, machine = strategy.task, strategy.machine
    lower = "Lower the learning rate" + (", use bf16 or fp32 in place of fp16" if machine.precision == "fp16" else "")
    if math.isfinite(result.metrics["loss"]):
        names = parameter_names(task)
        bad = {param for param, norm in zip(result.params, result.norms) if not math.isfinite(norm)}
        layer = next((name for param, name in reversed(names.items()) if param in bad), None)
        where = (
            f'the gradient of "{layer}" is not, and no later layer\'s is affected' if layer else "its gradient is not"
        )
        return _finding(f"The loss is finite, but {where}.", f"{lower}, and look after it for {_UNSAFE_MATHS}.", layer)

    first = _FirstFault()
    # A replay that fails must not hide the fault that it was to explain.
    with suppress(Exception), looked_into(task, machine.device, first):
        rng.restore(result.generators, machine.device)
        with machine.autocast():
            strategy.call(partial(task.prepare, result.micro_batches, result.step))
        for batch in result.micro_batches:
            with machine.autocast():
                strategy.call(partial(task, batch, result.step))
    task.zero_grad()

    if _has_fault(result.micro_batches, minus_infinity=False):
        reached = f', and the first layer that it reaches is "{first.name}"' if first.name else ""
        return _finding(f"The batch itself holds NaN or infinity{reached}.", _CLEAN_THE_DATA, first.name or None)
    if first.name is None:
        message = f"The loss is {result.metrics['loss']}, though every layer's output is finite."
        return _finding(message, f"{lower}, and look in the loss for {_UNSAFE_MATHS}.", None)
    place = f'"{first.name}" ({first.kind})' if first.name else f"the model's own forward ({first.kind})"
    message = f"The first layer to go non-finite is {place}"
    if first.came_in:
        message = f"The first non-finite values arise in the code just before {place}"
    return _finding(f"{message}.", f"{lower}, and look there for {_UNSAFE_MATHS}.", first.name or None)


def _finding(message: str, advice: str, layer: str | None) -> Finding:
    return Finding("non_finite", f"{message} The step was skipped.", advice, layer)


class _FirstFault:
    """Hooks fire as modules finish, so the innermost culprit comes first."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.kind, self.came_in = "", False

    def __call__(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        has_weights = next(module.parameters(recurse=False), None) is not None
        if self.name is None and _has_fault(output, minus_infinity=has_weights):
            self.name, self.kind = name, type(module).__name__
            self.came_in = _has_fault(inputs, minus_infinity=False)


def _has_fault(value: Any, *, minus_infinity: bool) -> bool:
    """Masks hold minus infinity on purpose."""
    return any(
        bool((~tensor.isfinite() if minus_infinity else tensor.isnan() | tensor.isposinf()).any())
        for tensor in floats_in(value)
    )
