"""An int8 release. No tolerance on tensors can verify one, so it is held to the task, beside the fp32 model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from burnish.console import say, warn
from burnish.errors import InputError
from burnish.hardware.machine import instruction_set
from burnish.metrics.evaluation import Evaluation, compare, from_totals, headline_interval, percent_of
from burnish.release.int8_report import Int8Report, TaskResult
from burnish.release.package import Expectation, Outputs, Quantiser
from burnish.release.parity import Row
from burnish.release.parity import compare as compare_exactly

_MOST_RELATIVE_ERROR = 0.2  # a cosine of 0.98
_MOST_ERROR_BESIDE_A_TASK = 0.5  # the drawn probes are unlike the model's own data, which then decides
# Another CPU rounds some values the other way, which changes the error, and should not much enlarge it.
_TIMES_ON_ANOTHER_CPU, _LEAST_LIMIT = 2, 0.05
_IN_INT8 = ", in int8"
_UNROUNDED = ("pixels", "pixel_values", "input_ids", "target_ids", "labels", "thresholds", "generation_settings")


@dataclass
class Task:
    measure: Callable[[Path], Evaluation]
    """A folder's metrics through its runtime, always on the same examples."""
    headlines: Sequence[str]
    most_loss: float
    is_asked_for: bool = False
    """Whether the user named its data. Any other task is given up where it cannot be measured."""


def quantise(
    quantiser: Quantiser, folder: Path, exact: Expectation, run: Callable[[], Outputs | Row], task: Task | str
) -> tuple[list[Row], Expectation, Int8Report]:
    """Turn a verified fp32 folder into int8. In place of a task may stand the reason why there is none."""
    kept = {name: value for name, value in exact.outputs.items() if name in (*_UNROUNDED, *quantiser.outputs)}
    expectation = replace(exact, outputs=kept, tolerances={name: exact.tolerances[name] for name in kept})
    fp32_bytes, fp32_seconds = _weight_bytes(folder), quantiser.seconds(folder)
    before = None
    if isinstance(task, Task):
        say("Measuring the fp32 model")
        try:
            before = task.measure(folder)
        except InputError as error:
            if task.is_asked_for:
                raise
            warn(str(error))
            task = (
                "It could not be measured on the run's data."  # the reason may name a path, and this goes in the card
            )
    most = _MOST_ERROR_BESIDE_A_TASK if isinstance(task, Task) else _MOST_RELATIVE_ERROR
    limits = {name: most for name in kept if name in quantiser.outputs}

    result, tries = None, 0
    for number, in_float in enumerate(quantiser.attempts(folder)):
        say(f"That lost too much. Trying again: {in_float}" if number else "Rounding to int8")
        rows, result = compare_int8(expectation, run(), limits), None
        if before and isinstance(task, Task) and all(row.passed for row in rows):
            result = task_result(before, task.measure(folder), task, tries := tries + 1)
        if all(row.passed for row in rows) and (result is None or task_row(result).passed):
            break
    if before and isinstance(task, Task) and result is None and all(row.difference is not None for row in rows):
        result = task_result(before, task.measure(folder), task, tries + 1)  # so that a failure has both figures

    for row in (row for row in rows if row.passed and row.difference is not None and row.name.endswith(_IN_INT8)):
        limits[row.name.removesuffix(_IN_INT8)] = max(_LEAST_LIMIT, _TIMES_ON_ANOTHER_CPU * float(row.difference or 0))
    report = Int8Report(
        instruction_set=instruction_set(),
        threads=torch.get_num_threads(),
        sizes=(fp32_bytes, _weight_bytes(folder)),
        seconds=(fp32_seconds, quantiser.seconds(folder)),
        float_products=in_float.products,
        float_weights=in_float.weights,
        limits=limits,
        task=result,
        not_checked=task if isinstance(task, str) else "",
    )
    return rows + ([task_row(result)] if result else []), expectation, report


def compare_int8(expectation: Expectation, found: Outputs | Row, limits: dict[str, float]) -> list[Row]:
    """The inputs must be as exact as ever. The outputs may be so far from fp32's, as a share of their length."""
    if isinstance(found, Row):
        return [found]
    allowed = {name: value for name, value in expectation.tolerances.items() if name not in limits}
    rows = compare_exactly(expectation.outputs, found, allowed)
    for name, limit in limits.items():
        exact, rounded, title = expectation.outputs[name], found.get(name), name + _IN_INT8
        assert isinstance(exact, Tensor)
        if isinstance(rounded, Tensor) and rounded.shape == exact.shape and rounded.isfinite().all():
            error = float((rounded - exact).norm() / exact.norm().clamp_min(1e-30))
            rows.append(Row(title, error <= limit, error, limit, "relative"))
        else:
            rows.append(Row(title, False, note="the release does not give finite values, in this shape"))
    return rows


def task_result(fp32: Evaluation, int8: Evaluation, task: Task, tries: int = 1) -> TaskResult:
    (metric,) = headline_interval(fp32, task.headlines)
    change = compare(fp32.counts, int8.counts, fp32.headlines or from_totals(percent_of))
    return TaskResult(
        metric=metric,
        fp32=fp32.metrics,
        int8=int8.metrics,
        interval=(change.low, change.high),
        examples=len(fp32.counts),
        most_loss=task.most_loss,
        tries=tries,
    )


def task_row(result: TaskResult) -> Row:
    note = f"points lost, from {result.fp32[result.metric]:.1f} to {result.int8[result.metric]:.1f}"
    return Row(result.metric + _IN_INT8, result.loss <= result.most_loss, result.loss, result.most_loss, note)


def _weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in (*folder.glob("*.onnx*"), *folder.glob("model.bin")))
