"""What training asks of a device, worked out from a model's shape. No weight has to exist."""

from dataclasses import dataclass

from burnish.config.shared import ParallelSettings
from burnish.planning.shards import state_bytes

# Of the activations that a block keeps in fp32: with 16-bit products, and with only the products' outputs kept.
_SHARE_IN_16_BITS, _SHARE_IF_SELECTIVE = 0.62, 0.7


@dataclass
class Footprint:
    """Models are counted in parameters, and activations in bytes for one sample in fp32."""

    trained: int
    step_flops: float
    """Of one step, over all ranks."""
    following: int = 0
    """Teachers: they have no gradient, and are sharded like what is trained."""
    frozen: int = 0
    """Whole on every rank."""
    released: int = 0
    evaluated: int = 0
    """What a sharded run gathers for evaluation."""
    blocks: int = 0
    block: int = 0
    """The parameters of one of those that train."""
    outside_blocks: int = 0
    """What trains or follows and is in no block."""
    block_activations: float = 0.0
    """Of all blocks together."""
    block_inputs: float = 0.0
    """Likewise. They are all that full activation checkpointing keeps."""
    other_activations: float = 0.0
    pair_activations: float = 0.0
    """For each pair of samples in the global batch, where a loss compares all with all."""

    @property
    def state(self) -> int:
        return state_bytes(self.trained, self.following)


@dataclass(frozen=True)
class Layout:
    ranks: int
    shards: int
    batch: int
    micro_batch: int
    precision: str
    parallel: ParallelSettings


def training_memory(footprint: Footprint, layout: Layout) -> dict[str, float]:
    """Bytes on each rank during a step, by what they hold."""
    parts = {
        "weights": 4 * ((footprint.trained + footprint.following) / layout.shards + footprint.frozen),
        "gradients": 4 * footprint.trained / layout.shards,
        "optimizer": 8 * footprint.trained / layout.shards,
        "activations": layout.micro_batch * _for_a_sample(footprint, layout)
        + layout.batch**2 * footprint.pair_activations,
    }
    if layout.precision != "fp32" and (layout.shards == 1 or layout.parallel.activation_checkpointing == "none"):
        parts["activations"] += 2 * footprint.trained  # autocast's copies of the weights
    if (
        layout.shards > 1
    ):  # the whole weights and gradient of two blocks and of the rest, and the buffers that carry them
        parts["gathered"] = 4 * (6 * footprint.block + 3 * footprint.outside_blocks)
    elif layout.ranks > 1 and layout.micro_batch * layout.ranks < layout.batch:
        parts["gradients"] *= 2  # they add up beside DDP's buffers
    return parts


def evaluation_memory(footprint: Footprint, layout: Layout) -> dict[str, float]:
    parts = {
        name: size for name, size in training_memory(footprint, layout).items() if name in ("weights", "optimizer")
    }
    return parts | {"the whole model, for evaluation": 4 * footprint.evaluated * (layout.shards > 1)}


def _for_a_sample(footprint: Footprint, layout: Layout) -> float:
    kept = footprint.block_activations * (1 if layout.precision == "fp32" else _SHARE_IN_16_BITS)
    one_block = kept / max(footprint.blocks, 1)
    match layout.parallel.activation_checkpointing:
        case "full":
            kept = footprint.block_inputs + one_block
        case "selective":
            kept = _SHARE_IF_SELECTIVE * kept + one_block
    return kept + one_block + footprint.other_activations  # the backward pass needs about a block's worth more
