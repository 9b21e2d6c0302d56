"""A seq2seq run's size."""

import numpy as np

from burnish.planning.footprint import Footprint
from burnish.recipes.seq2seq.data import TextPairBatches
from burnish.recipes.seq2seq.planning import FlopCount
from burnish.recipes.seq2seq.task import TextTask


def footprint(task: TextTask, batches: TextPairBatches) -> Footprint:
    work, sides = FlopCount(task.model), (batches.inputs.lengths, batches.targets.lengths)
    inputs, targets = (int(np.percentile(lengths, 75 if task.packed else 100)) for lengths in sides)
    logits = 4 * 2 * work.vocabulary * targets
    blocks = [sum(param.numel() for param in block.parameters()) for block in task.blocks()]
    return Footprint(
        trained=work.parameters,
        step_flops=3 * work.forward(*sides) * min(batches.order.batch_size, batches.order.samples),
        released=work.parameters,
        evaluated=work.parameters,
        blocks=2 * work.layers,
        block=max(blocks, default=0),
        outside_blocks=work.parameters - sum(blocks),
        block_activations=work.activation_bytes(inputs, targets) - logits,
        block_inputs=4 * work.layers * work.width * (inputs + targets),
        other_activations=logits,
    )
