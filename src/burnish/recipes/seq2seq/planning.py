"""What a run will cost, and the choices that follow: its length, its micro-batch, and how much is evaluated."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from burnish.engine.nested import to_device
from burnish.hardware import Machine, matrix_rate
from burnish.recipes.seq2seq.data import TextPairBatches, pack
from burnish.recipes.seq2seq.scoring import Example
from burnish.recipes.seq2seq.settings import Seq2SeqSettings
from burnish.recipes.seq2seq.task import TextTask

_USUAL_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 3, 20, 200
_MOST_VALIDATIONS = 5
_VALIDATION_SHARE, _QUICK_EXAMPLES = 0.08, (16, 512)
_MOST_OF_BUDGET_FOR_FIGURES, _LEAST_EXAMPLES = 0.35, 32
_CPU_ACTIVATION_BYTES = 1 << 30


class FlopCount:
    """Floating-point operations, from the model's shape. Unlike timings they are the same in every run."""

    def __init__(self, model: Any) -> None:
        table = model.get_input_embeddings().weight
        encoder, decoder = (
            sum(module.weight.numel() for module in stack.modules() if isinstance(module, torch.nn.Linear))
            for stack in (model.get_encoder(), model.get_decoder())
        )
        # An eighth of a decoder projects the input's tokens to keys and values.
        self.per_input_token, self.per_target_token = 2 * (encoder + decoder / 8), 2 * (decoder * 7 / 8 + table.numel())
        self.vocabulary, self.width = table.shape
        self.layers = getattr(model.config, "num_hidden_layers", 12)
        self.parameters = sum(param.numel() for param in model.parameters())

    def forward(self, input_lengths: Any, target_lengths: Any) -> float:
        """The mean for one sample."""
        inputs, targets = np.asarray(input_lengths, dtype=float), np.asarray(target_lengths, dtype=float)
        attention = 4 * self.width * self.layers * (inputs**2 + targets**2 + inputs * targets)
        return float(np.mean(self.per_input_token * inputs + self.per_target_token * targets + attention))

    def generating(self, examples: Sequence[Example], beams: int) -> float:
        """The mean for one example. A token costs about twice its operations, since each step reads all the weights."""
        answers = [2 * beams * len(example.labels[0]) for example in examples]
        return self.forward([len(example.input_ids) for example in examples], answers)

    def activation_bytes(self, inputs: int, targets: int) -> float:
        """Roughly, for one sample in fp32."""
        per_layer = 14 * self.width * (inputs + 1.5 * targets) + self.width / 64 * (inputs + targets) ** 2
        return 4 * (self.layers * per_layer + 2 * self.vocabulary * targets)


@dataclass
class Planner:
    settings: Seq2SeqSettings
    machine: Machine
    task: TextTask
    batches: TextPairBatches
    held_out: list[list[Example]]
    """Validation, then test if there is one."""

    def __post_init__(self) -> None:
        self.work = FlopCount(self.task.model)
        self.notes: list[str] = []
        inputs, targets = self.batches.inputs.lengths, self.batches.targets.lengths
        samples = self.batches.order.samples / self.batches.steps_per_epoch
        self.per_step = 3 * self.work.forward(inputs, targets) * samples + 200 * self.work.parameters  # and the update
        self.per_example = self.work.generating(self.held_out[0], self.settings.eval.beams or 1)

    def choose(self, seconds_left: float | None) -> tuple[int, float]:
        """Fill in what the settings leave open. Returns the steps, and the seconds that the run should take."""
        train, evaluation, epoch = self.settings.train, self.settings.eval, self.batches.steps_per_epoch
        train.micro_batch_size = train.micro_batch_size or self._micro_batch_size()
        if train.max_steps is None and train.epochs is None:
            train.epochs = min(_MOST_EPOCHS, max(_USUAL_EPOCHS, math.ceil(_LEAST_STEPS / epoch)))
        wanted = train.max_steps or max(1, round((train.epochs or 0) * epoch))
        if seconds_left is None and train.max_minutes is None:
            train.budget_steps = wanted  # so that a budget that is given on resuming does not reshape the run
        if seconds_left is not None and train.budget_steps is None:
            rate = self._measured_rate()
            train.budget_steps = self._fit(wanted, (seconds_left - self._fixed_seconds()) * rate)
        else:
            packed_share = 0.7 if self.machine.precision == "fp32" else 0.5
            rate = matrix_rate(self.machine) * (packed_share if self.task.packed else 0.35)
        steps = min(wanted, train.budget_steps or wanted)
        if steps < wanted:
            self.notes.append(f"The time budget allows {steps:,} of {wanted:,} steps, so the schedule is shortened.")

        if train.dropout is None:
            train.dropout = 0.0 if steps <= _USUAL_EPOCHS * epoch else 0.1
        if evaluation.every_steps is None:
            evaluation.every_steps = epoch * (evaluation.every_epochs or math.ceil(steps / epoch / _MOST_VALIDATIONS))
        per_quick_example = 1.5 * self.per_example * (1 + math.ceil(steps / evaluation.every_steps))  # with its loss
        if evaluation.quick_examples is None:
            affordable = int(_VALIDATION_SHARE * steps * self.per_step / per_quick_example)
            evaluation.quick_examples = min(int(np.clip(affordable, *_QUICK_EXAMPLES)), len(self.held_out[0]))
        work = steps * self.per_step + evaluation.quick_examples * per_quick_example + self._figures_work()
        return steps, work / rate + self._fixed_seconds()

    def _fit(self, steps: int, work_left: float) -> int:
        evaluation, whole = self.settings.eval, self._figures_work()
        fits = steps * self.per_step * (1 + _VALIDATION_SHARE) + whole <= work_left
        if not fits and evaluation.max_examples is None and whole > _MOST_OF_BUDGET_FOR_FIGURES * work_left:
            largest = max(map(len, self.held_out))
            kept = max(_LEAST_EXAMPLES, int(largest * _MOST_OF_BUDGET_FOR_FIGURES * work_left / whole))
            if kept < largest:
                evaluation.max_examples = kept
                self.notes.append(f"To fit the time budget, the figures come from {kept:,} of {largest:,} examples.")
        return max(1, int((work_left - self._figures_work()) / (1 + _VALIDATION_SHARE) / self.per_step))

    def _figures_work(self) -> float:
        """Before and after. An untrained model's answers run on, and generation is in fp32 whatever training is in."""
        examples = sum(min(len(split), self.settings.eval.max_examples or len(split)) for split in self.held_out)
        return examples * self.per_example * 3 * (1 if self.machine.precision == "fp32" else 1.5)

    def _fixed_seconds(self) -> float:
        """Checkpoints, the release and its verification."""
        return 12 + 0.6e-6 * self.work.parameters

    def _micro_batch_size(self) -> int:
        device = self.machine.device
        if device.type == "cuda":
            allowed = (torch.cuda.get_device_properties(device).total_memory - 20 * self.work.parameters) / 2
        else:
            allowed = _CPU_ACTIVATION_BYTES if device.type == "cpu" else psutil.virtual_memory().total / 8
        # Packed, a batch costs what its rows cost; padded, what its longest does.
        share, batch_size = 75 if self.task.packed else 100, self.settings.train.batch_size
        lengths = (int(np.percentile(side.lengths, share)) for side in (self.batches.inputs, self.batches.targets))
        fitting = max(1, allowed // self.work.activation_bytes(*lengths))
        return math.ceil(batch_size / math.ceil(batch_size / fitting))

    def _measured_rate(self) -> float:
        """FLOP/s of real passes now, with a margin, since a budget must hold on a busy or unusual machine too."""
        inputs, targets = self.batches.inputs, self.batches.targets
        rows = np.argsort(inputs.lengths, kind="stable")[len(inputs) // 2 :][: self.settings.train.micro_batch_size]
        batch = pack([inputs[row] for row in rows], [targets[row] for row in rows], self.batches.start_id)
        batch = to_device(batch, self.machine.device)
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds[1:]) < 1:  # the first pass also warms the allocator up
            started = time.perf_counter()
            with self.machine.autocast():
                loss = self.task(batch, 0).total
            with self.machine.products():
                loss.backward()
            loss.item()
            self.task.zero_grad()
            seconds.append(time.perf_counter() - started)
        work = 3 * len(rows) * self.work.forward(inputs.lengths[rows], targets.lengths[rows])
        return 0.85 * work / float(np.mean(seconds[1:]))
