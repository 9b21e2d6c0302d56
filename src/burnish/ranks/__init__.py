"""The processes of one run, and how they agree. One process is the case of one rank, and never imports torch here."""

from burnish.ranks.agreeing import divided, from_first, gathered, in_turn, largest, on_first, together, total
from burnish.ranks.faults import faults_explained, joined
from burnish.ranks.membership import Team, alone, is_launched, team

__all__ = [
    "Team",
    "alone",
    "divided",
    "faults_explained",
    "from_first",
    "gathered",
    "in_turn",
    "is_launched",
    "joined",
    "largest",
    "on_first",
    "team",
    "together",
    "total",
]
