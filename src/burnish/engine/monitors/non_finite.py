"""Where a step stopped being finite, found by running it again with a hook on every module."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from burnish import distributed
from burnish.engine import rng
from burnish.engine.journal import Finding
from burnish.engine.monitors.hooks import floats_in, looked_into, parameter_names
from burnish.engine.placement import Placement
from burnish.engine.update import StepResult

_CLEAN_THE_DATA = "Clean the data."
_UNSAFE_MATHS = "a division, log or square root that meets zero or a negative number"


def diagnose(placement: Placement, outcome: StepResult) -> Finding:
    """Every rank replays its own share, and the one that met the fault knows most."""
    findings = distributed.all_gather(_diagnose_own_share(placement, outcome))
    return max(findings, key=lambda finding: (finding.advice == _CLEAN_THE_DATA, finding.layer is not None))


def _diagnose_own_share(placement: Placement, outcome: StepResult) -> Finding:
    task, machine = placement.task, placement.machine
    lower = "Lower the learning rate" + (", use bf16 or fp32 in place of fp16" if machine.precision == "fp16" else "")
    if math.isfinite(outcome.figures["loss"]):
        names = parameter_names(task)
        bad = {param for param, norm in zip(outcome.params, outcome.norms) if not math.isfinite(norm)}
        layer = next((name for param, name in reversed(names.items()) if param in bad), None)
        where = (
            f'the gradient of "{layer}" is not, and no later layer\'s is affected' if layer else "its gradient is not"
        )
        return _finding(f"The loss is finite, but {where}.", f"{lower}, and look after it for {_UNSAFE_MATHS}.", layer)

    first = _FirstFault()
    # A replay that fails must not hide the fault that it was to explain.
    with suppress(Exception), looked_into(task, machine.device, first):
        rng.restore(outcome.generators, machine.device)
        with machine.autocast():
            placement.call(partial(task.prepare, outcome.micro_batches, outcome.step))
        for batch in outcome.micro_batches:
            with machine.autocast():
                placement.call(partial(task, batch, outcome.step))
    task.zero_grad()

    if _has_fault(outcome.micro_batches, minus_infinity=False):
        reached = f', and the first layer that it reaches is "{first.name}"' if first.name else ""
        return _finding(f"The batch itself holds NaN or infinity{reached}.", _CLEAN_THE_DATA, first.name or None)
    if first.name is None:
        message = f"The loss is {outcome.figures['loss']}, though every layer's output is finite."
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
