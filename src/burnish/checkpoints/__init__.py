"""State to a checksummed folder of safetensors and JSON, and back."""

from burnish.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint, read_weights
from burnish.checkpoints.shards import in_memory
from burnish.checkpoints.shelf import Shelf

__all__ = ["Checkpoint", "DamagedCheckpoint", "Shelf", "in_memory", "read_weights"]
