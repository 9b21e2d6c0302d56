"""What a seq2seq run costs in time and memory, from the model's shape and the texts' lengths."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
from torch.nn.utils.parametrize import is_parametrized

from burnish.planning.footprint import Footprint, count_parameters
from burnish.recipes.seq2seq.data import TextPairBatches
from burnish.recipes.seq2seq.evaluation import Example
from burnish.recipes.seq2seq.task import TextTask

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
        self.parameters = count_parameters(model)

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


def footprint(task: TextTask, batches: TextPairBatches, device: torch.device) -> Footprint:
    work, batch = FlopCount(task.model), batches.order.batch_size
    sides = (batches.inputs.lengths, batches.targets.lengths)
    # Packed, a batch costs what its rows cost; padded, what its longest does.
    inputs, targets = (int(np.percentile(lengths, 75 if task.packed else 100)) for lengths in sides)
    activations, logits = work.activation_bytes(inputs, targets), 4 * 2 * work.vocabulary * targets
    room = psutil.virtual_memory().total / 8 if device.type == "mps" else _CPU_ACTIVATION_BYTES
    room /= 2 if any(map(is_parametrized, task.model.modules())) else 1  # adapters are chosen to save memory
    passes = math.ceil(batch / max(1, room // activations))
    return replace(
        Footprint.of(task),
        step_flops=3 * work.forward(*sides) * min(batch, batches.order.samples),
        blocks=2 * work.layers,
        block_activations=activations - logits,
        block_inputs=4 * work.layers * work.width * (inputs + targets),
        other_activations=logits,
        cpu_micro_batch=math.ceil(batch / passes),
    )
