"""A task on the run's devices: in one process, copied to every rank (DDP), or sharded among them (FSDP2)."""

from burnish.config.shared import ParallelSettings
from burnish.engine.placement.single import Placement
from burnish.engine.task import Task
from burnish.hardware import Machine

__all__ = ["Placement", "place"]


def place(task: Task, machine: Machine, settings: ParallelSettings) -> Placement:
    """Build the optimizer afterwards, since sharding replaces the parameters."""
    if machine.world_size == 1:
        return Placement(task, machine, settings)
    from burnish.engine.placement.replicated import Replicated
    from burnish.engine.placement.sharded import Sharded

    return (Sharded if machine.shards > 1 else Replicated)(task, machine, settings)
