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
from burnish.engine.data import StepData
from burnish.engine.logger import MetricsLogger
from burnish.engine.module_state import evaluating, has_lazy_parts
from burnish.engine.monitors.statistics import (
    Activations,
    embedding_statistics,
    histogram,
    looked_into,
    parameter_names,
    rms,
    rounded,
    sample,
)
from burnish.engine.monitors.symptoms import Matrix, Symptoms
from burnish.engine.nested import to_device
from burnish.engine.step import StepResult
from burnish.engine.strategy import Strategy
from burnish.engine.task import Probe
from burnish.hardware.sharding import local

_TIME_SHARE = 0.01
_FEWEST_STEPS_BETWEEN = 20
_VALUES_REPLAYED = 32


class Monitors:
    def __init__(
        self, strategy: Strategy, settings: MonitorSettings, logger: MetricsLogger, probe_batch: Any, advice: str
    ) -> None:
        """`advice` is what to try when the loop waits for data."""
        self.strategy, self.task, self.machine = strategy, strategy.task, strategy.machine
        self.settings, self.logger, self.state = settings, logger, logger.state
        self.probe_batch, self.advice = probe_batch, advice
        self.resting = 1
        """Whether any rank is out of time. The loop sets it, so that all ranks look at the same steps."""
        self.symptoms = Symptoms()
        # On a CPU, loading and training share the cores, so there is less to win.
        self._allowed_wait = 0.8 if self.machine.device.type == "cpu" else 0.5
        self._looked_at = -1
        self._can_probe = True
        self._activations: Activations | None = None
        self._weights_before: dict[nn.Parameter, np.ndarray] | None = None
        self._gradients: tuple[list[nn.Parameter], list[float]] | None = None
        self._credit = 0.0
        """Seconds that the monitors may still spend."""

    @property
    def is_out_of_time(self) -> bool:
        return self._credit <= 0

    def before_step(self, batch: StepData, is_last: bool) -> None:
        if not self.settings.enabled:
            return
        step, self._weights_before = self.state.step, None
        if self.probe_batch is None:
            self.probe_batch = batch.micro_batches[0]
        if step == 0:
            self.inspect()
        if step == 0 or is_last or self._is_due(step + 1):
            started = time.perf_counter()
            self._weights_before = {param: sample(local(param)) for param in self._trained()}
            self._credit -= time.perf_counter() - started

    def after_step(self, result: StepResult, waited: float) -> None:
        if not self.settings.enabled:
            return
        if self.state.position > 1:  # an epoch's first wait is for its workers to start
            seconds = waited + result.seconds
            self._credit += _TIME_SHARE * seconds
            self.logger.find(self.symptoms.starving(waited, seconds, self._allowed_wait, self.advice))
        if result.applied:
            self._gradients = (result.params, result.norms)
            loss, norm = result.metrics["loss"], result.metrics["grad_norm"]
            finding = self.symptoms.in_step(loss, norm, result.count, self._steepest)
            if finding and not self.logger.has_found("exploding_gradients"):  # an explosion is spikes all the way
                self.logger.find(finding)
            if self._weights_before is not None:
                self.inspect()
        self._weights_before = None

    def after_validation(self, metrics: dict[str, float], metric: str, training_loss: float | None) -> None:
        if self.settings.enabled and all(map(math.isfinite, metrics.values())):
            self.logger.find(self.symptoms.overfitting(metrics, metric, training_loss))

    def inspect(self) -> None:
        step = self.state.step
        if not self.settings.enabled or step == self._looked_at or has_lazy_parts(self.task):
            return
        started, self._looked_at = time.perf_counter(), step
        with np.errstate(all="ignore"):
            # One step after the first look, only the gradients are news.
            line = {} if step == 1 and self.settings.every_steps != 1 else self._probe(step)
            line["parameters"] = self._parameters(step)
        self.logger.log("layers", line)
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
                probe = self.strategy.call(lambda: self.task.probe(to_device(self.probe_batch, device)))
        except Exception as error:  # a monitor must never be what ends a run
            self._can_probe = False
            console.warn(f"Activations are not monitored, since the model failed on the probe batch: {error!r}")
            return {}
        self._activations = activations
        line: dict[str, Any] = {"activations": activations.layers}
        if step > 0:
            self.logger.find(self.symptoms.dead_layer(activations))
        if probe.embeddings is not None and (metrics := embedding_statistics(probe.embeddings)):
            line["embeddings"] = metrics
            self.logger.find(self.symptoms.collapse(metrics, probe))
        return line | _replay(probe)

    def _parameters(self, step: int) -> dict[str, Any]:
        names, before = parameter_names(self.task), self._weights_before or {}
        norms = dict(zip(*self._gradients)) if self._gradients else {}
        described, matrices = {}, []
        for param in self._trained():
            values = sample(local(param))
            metrics: dict[str, Any] = {"histogram": histogram(values)}
            movement = rms(values - before[param]) if param in before else None
            if movement is not None and (size := rms(before[param])):
                metrics["update_ratio"] = rounded(movement / size)
            if param in norms:
                metrics["grad_norm"] = rounded(norms[param])
                if param.ndim > 1:
                    matrices.append(Matrix(names[param], norms[param] / math.sqrt(param.numel()), movement))
            described[names[param]] = metrics
        if not self.logger.has_found("dead_layer"):  # it starves the layers before it, and is the better explanation
            self.logger.find(self.symptoms.in_gradients(step, matrices, self._activations))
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
