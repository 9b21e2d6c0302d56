"""State to a checksummed folder of safetensors and JSON, and back."""

from burnish.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint, Draft, read_weights
from burnish.checkpoints.shards import in_memory

__all__ = ["Checkpoint", "DamagedCheckpoint", "Draft", "in_memory", "read_weights"]
