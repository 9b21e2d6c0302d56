"""When the monitors look, and what they record. No hook is attached while a step runs."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from burnish import console
from burnish.config.shared import MonitorSettings
from burnish.engine.journal import Journal
from burnish.engine.module_state import evaluating, has_lazy_parts
from burnish.engine.monitors.hooks import looked_into, parameter_names
from burnish.engine.monitors.statistics import Activations, embedding_figures, histogram, rms, rounded, sample
from burnish.engine.monitors.symptoms import Matrix, Symptoms
from burnish.engine.nested import to_device
from burnish.engine.placement import Placement
from burnish.engine.task import Probe
from burnish.engine.update import StepResult
from burnish.hardware.sharding import local

_TIME_SHARE = 0.01
_FEWEST_STEPS_BETWEEN = 20
_VALUES_REPLAYED = 32


class Monitors:
    def __init__(self, placement: Placement, settings: MonitorSettings, journal: Journal, probe_batch: Any) -> None:
        self.placement, self.task, self.machine = placement, placement.task, placement.machine
        self.settings, self.journal, self.probe_batch = settings, journal, probe_batch
        self.resting = 1
        """Whether any rank is out of time. The loop sets it, so that all ranks look at the same steps."""
        self.symptoms = Symptoms()
        self._looked_at = -1
        self._can_probe = True
        self._activations: Activations | None = None
        self._weights_before: dict[nn.Parameter, np.ndarray] | None = None
        self._gradients: tuple[list[nn.Parameter], list[float]] | None = None
        self._planned_step = -1
        self._credit = 0.0
        """Seconds that the monitors may still spend."""

    @property
    def is_out_of_time(self) -> bool:
        return self._credit <= 0

    @property
    def inspecting(self) -> bool:
        """Whether the step in progress will be looked at, so that the next must not start before."""
        return self._weights_before is not None

    def before_step(self, step: int, batch: Any, is_last: bool) -> None:
        if not self.settings.enabled:
            return
        if self.probe_batch is None:
            self.probe_batch = batch
        if step == 0:
            self.inspect(0)
        if step == 0 or is_last or self._is_due(step + 1):
            started = time.perf_counter()
            self._planned_step = step
            self._weights_before = {param: sample(local(param)) for param in self._trained()}
            self._credit -= time.perf_counter() - started

    def after_step(self, outcome: StepResult) -> None:
        if not self.settings.enabled:
            return
        step = outcome.step + 1
        if outcome.applied:
            self._gradients = (outcome.params, outcome.norms)
            loss, norm = outcome.figures["loss"], outcome.figures["grad_norm"]
            finding = self.symptoms.in_step(loss, norm, outcome.count, self._steepest)
            if finding and not self.journal.has_found("exploding_gradients"):  # an explosion is spikes all the way
                self.journal.find(step, finding)
        if outcome.step == self._planned_step:
            if outcome.applied:
                self.inspect(step)
            self._weights_before = None

    def after_waiting(self, step: int, waited: float, seconds: float, advice: str) -> None:
        if self.settings.enabled:
            self._credit += _TIME_SHARE * seconds
            # On a CPU, loading and training share the cores, so there is less to win.
            allowed_share = 0.8 if self.machine.device.type == "cpu" else 0.5
            self.journal.find(step, self.symptoms.starving(waited, seconds, allowed_share, advice))

    def after_validation(self, step: int, figures: dict[str, float], metric: str, training_loss: float | None) -> None:
        if self.settings.enabled and all(map(math.isfinite, figures.values())):
            self.journal.find(step, self.symptoms.overfitting(figures, metric, training_loss))

    def inspect(self, step: int) -> None:
        if not self.settings.enabled or step == self._looked_at or has_lazy_parts(self.task):
            return
        started, self._looked_at = time.perf_counter(), step
        with np.errstate(all="ignore"):
            # One step after the first look, only the gradients are news.
            line = {} if step == 1 and self.settings.every_steps != 1 else self._probe(step)
            line["parameters"] = self._parameters(step)
        self.journal.log("layers", step, line)
        self._credit -= time.perf_counter() - started

    def _is_due(self, step: int) -> bool:
        if self.settings.every_steps:
            return step % self.settings.every_steps == 0
        # The gap grows with the run, which keeps the log of a million steps small.
        return not self.resting and step - self._looked_at >= max(_FEWEST_STEPS_BETWEEN, step // 50)

    def _probe(self, step: int) -> dict[str, Any]:
        if not self._can_probe or self.probe_batch is None:
            return {}
        activations, device = Activations(), self.machine.device
        try:
            with evaluating(self.task), looked_into(self.task, device, activations), self.machine.autocast():
                probe = self.placement.call(lambda: self.task.probe(to_device(self.probe_batch, device)))
        except Exception as error:  # a monitor must never be what ends a run
            self._can_probe = False
            console.warn(f"Activations are not monitored, since the model failed on the probe batch: {error!r}")
            return {}
        self._activations = activations
        line: dict[str, Any] = {"activations": activations.layers}
        if step > 0:
            self.journal.find(step, self.symptoms.dead_layer(activations))
        if probe.embeddings is not None and (figures := embedding_figures(probe.embeddings)):
            line["embeddings"] = figures
            self.journal.find(step, self.symptoms.collapse(figures, probe))
        return line | _replay(probe)

    def _parameters(self, step: int) -> dict[str, Any]:
        names, before = parameter_names(self.task), self._weights_before or {}
        norms = dict(zip(*self._gradients)) if self._gradients else {}
        described, matrices = {}, []
        for param in self._trained():
            values = sample(local(param))
            figures: dict[str, Any] = {"histogram": histogram(values)}
            movement = rms(values - before[param]) if param in before else None
            if movement is not None and (size := rms(before[param])):
                figures["update_ratio"] = rounded(movement / size)
            if param in norms:
                figures["grad_norm"] = rounded(norms[param])
                if param.ndim > 1:
                    matrices.append(Matrix(names[param], norms[param] / math.sqrt(param.numel()), movement))
            described[names[param]] = figures
        if not self.journal.has_found("dead_layer"):  # it starves the layers before it, and is the better explanation
            self.journal.find(step, self.symptoms.in_gradients(step, matrices, self._activations))
        return described

    def _trained(self) -> list[nn.Parameter]:
        params = self.task.parameters()
        return [p for p in params if p.requires_grad and not is_lazy(p) and p.is_floating_point() and local(p).numel()]

    def _steepest(self) -> str | None:
        if not self._gradients or not self._gradients[0]:
            return None
        params, norms = self._gradients
        return parameter_names(self.task).get(params[int(np.argmax(norms))])

    def state_dict(self) -> dict[str, Any]:
        return {"symptoms": asdict(self.symptoms), "looked_at": self._looked_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.symptoms, self._looked_at = Symptoms(**state["symptoms"]), state["looked_at"]


def _replay(probe: Probe) -> dict[str, Any]:
    def shown(value: str | Tensor | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        numbers = value.detach().flatten()[:_VALUES_REPLAYED].tolist()
        numbers = [rounded(number) if isinstance(number, float) else number for number in numbers]
        return None if value.is_complex() else numbers[0] if len(numbers) == 1 else numbers

    if probe.prediction is None:
        return {}
    return {"replay": {"prediction": shown(probe.prediction), "target": shown(probe.target)}}
