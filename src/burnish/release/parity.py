"""Comparing a release's outputs with the reference's, and how far apart they may be."""

from dataclasses import asdict, dataclass, field, replace
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from burnish.release.int8_report import Int8Report
from burnish.release.package import Outputs
from burnish.release.runners.views import INSIDE

_TIGHTEST = 1e-5
_NOISE_MARGIN = 20
_FP32_EPSILON = 1.2e-7


@dataclass(frozen=True)
class Row:
    name: str
    passed: bool
    difference: float | None = None
    """The largest absolute difference; for token ids and texts, how many differ."""
    tolerance: float | None = None
    note: str = ""
    cause: str = ""
    """For a failure, the layer or the step of the preprocessing at which it begins, where that can be seen."""


@dataclass(frozen=True)
class Verification:
    rows: list[Row]
    reference: str
    device: str = "cpu"
    assumptions: list[str] = field(default_factory=list)
    not_checked: str = ""
    """Why the release of a run was not compared with the run's own results on validation examples."""
    int8: Int8Report | None = None

    @property
    def passed(self) -> bool:
        return bool(self.rows) and all(row.passed for row in self.rows)

    def lines(self) -> list[str]:
        width = max(len(row.name) for row in self.rows)
        precision = "int8" if self.int8 else "fp32"
        lines = [
            f"The release on {self.device} in {precision}, in a fresh process, against {self.reference}:",
            f"  {'':{width}}  difference  tolerance",
        ]
        for row in self.rows:
            figures = f"{_figure(row.difference):>10}  {_figure(row.tolerance):>9}"
            lines.append(f"  {row.name:{width}}  {figures}  {'ok' if row.passed else 'FAILED'}  {row.note}".rstrip())
        failed = next((row.name for row in self.rows if not row.passed), None)
        lines += [f"The two sides first diverge {row.cause}." for row in self.rows if row.cause]
        if self.not_checked:
            lines.append(f"The check on validation examples was not made. {self.not_checked}")
        if self.int8:
            lines += ["", *self.int8.lines()]
        passed = "Verified, but not on its task." if self.int8 and not self.int8.task else "Verified."
        return [*lines, f"Not verified. The first check that failed: {failed}." if failed else passed]

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self), "int8": self.int8 and self.int8.model_dump()}


def tolerances(single: Outputs, double: Outputs) -> dict[str, float]:
    """1e-5 where fp32 can attain it, and otherwise a margin over the reference's own rounding noise."""
    allowed = {}
    for name, value in single.items():
        precise = double.get(name, value)
        if isinstance(value, Tensor) and isinstance(precise, Tensor) and value.is_floating_point():
            allowed[name] = _TIGHTEST
            if value.numel() and value.shape == precise.shape and value.isfinite().all() and precise.isfinite().all():
                noise = max(float((value - precise).abs().max()), _FP32_EPSILON * float(value.abs().max()))
                allowed[name] = max(_TIGHTEST, _NOISE_MARGIN * noise)
        else:
            allowed[name] = 0.0
    return allowed


def compare(expected: Outputs, found: Outputs, allowed: dict[str, float]) -> list[Row]:
    rows = [_compare_one(name, expected[name], found.get(name), allowed[name]) for name in allowed]
    layer = _first_to_diverge([row for row in rows if not decides(row.name)], found)
    explained = []
    for row in (row for row in rows if decides(row.name)):
        ours, theirs = expected[row.name], found.get(row.name)
        if row.passed:
            explained.append(row)
        elif row.name in ("pixels", "pixel_values") and isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            explained.append(replace(row, cause=f"in the preprocessing, at {preprocessing_fault(ours, theirs)}"))
        elif "another size" in row.name and not layer and all(earlier.passed for earlier in explained):
            explained.append(replace(row, cause="where positions are fitted to another image size"))
        else:
            explained.append(replace(row, cause=layer))
            layer = ""
    return explained


def decides(name: str) -> bool:
    return not name.startswith(INSIDE)


def with_atol(allowed: dict[str, float], atol: float | None) -> dict[str, float]:
    """Token ids and texts stay exact."""
    return {name: atol if atol is not None and limit and decides(name) else limit for name, limit in allowed.items()}


def _first_to_diverge(layers: list[Row], found: Outputs) -> str:
    is_hidden = False
    for row in layers:
        if row.name in found and not row.passed:
            return f"at {'or before ' * is_hidden}{row.name.removeprefix(INSIDE)}"
        is_hidden = row.name not in found
    return ""


def _compare_one(name: str, expected: Tensor | list[str], found: Tensor | list[str] | None, tolerance: float) -> Row:
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        unequal = [(one, other) for one, other in zip(expected, found) if one != other]
        note = f"expected {unequal[0][0][:60]!r}, got {unequal[0][1][:60]!r}" if unequal else ""
        return Row(name, not unequal, len(unequal), 0, note)
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return Row(name, False, note="the release does not give this output")
    if expected.shape != found.shape:
        return Row(name, False, note=f"shape {tuple(found.shape)}, expected {tuple(expected.shape)}")
    if not expected.is_floating_point():
        differing = int((expected != found).sum())
        return Row(name, differing == 0, differing, 0)
    for side, values in (("release", found), ("reference", expected)):
        if not values.isfinite().all():
            return Row(name, False, tolerance=tolerance, note=f"the {side} gives NaN or infinity")
    difference = float((expected.double() - found.double()).abs().max()) if expected.numel() else 0.0
    return Row(name, difference <= tolerance, difference, tolerance)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return str(int(value)) if value == int(value) else f"{value:.1e}"


_SAME = 1e-3


def preprocessing_fault(expected: Tensor, found: Tensor) -> str:
    if expected.shape != found.shape:
        return "the size of the resize or the crop"
    ours, theirs = (side.transpose(0, 1).flatten(1).double() for side in (expected, found))
    for order in permutations(range(len(ours))):
        # A normalisation is a straight line for each channel. If lines explain the difference, the pictures agree.
        mine = ours[list(order)]
        scale = theirs.std(dim=1, keepdim=True) / mine.std(dim=1, keepdim=True)
        residue = theirs - scale * mine
        if (residue.std(dim=1) < _SAME * theirs.std(dim=1)).all():
            if list(order) != sorted(order):
                return "the order of the colour channels"
            same_scale = torch.allclose(scale, torch.ones_like(scale), atol=1e-5)
            return "the normalisation's mean" if same_scale else "the normalisation's std, or the scaling to 0..1"
    return "the resizing: its filter, its geometry or the crop"
