"""The processes of one run, and how they agree. One process is the case of one rank, and never imports torch here."""

from burnish.distributed.faults import faults_explained, joined
from burnish.distributed.group import World, alone, is_launched, world
from burnish.distributed.objects import all_gather, broadcast, divided, in_turn, largest, on_rank_zero, together, total

__all__ = [
    "World",
    "all_gather",
    "alone",
    "broadcast",
    "divided",
    "faults_explained",
    "in_turn",
    "is_launched",
    "joined",
    "largest",
    "on_rank_zero",
    "together",
    "total",
    "world",
]
