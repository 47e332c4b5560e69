"""Decides which of a group's jobs go on next. Pure: no clock and no database.

With rungs this is asynchronous successive halving (Li et al., 2020): no device waits for a rung to
fill, as a trial may leave one once it is among the best of those that have reached it so far.
Without, jobs just go in order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainport.groups import Halving, MemberStatus

ACTIVE = frozenset({"queued", "running"})


@dataclass(frozen=True)
class Standing:
    number: int
    status: MemberStatus
    costs: Sequence[float | None] = ()
    """At each rung that it has reached. Lower is better."""


def first_rung(halving: Halving, epochs: int) -> int:
    """By default two rungs from the end: a far earlier one saves little, and tells less."""
    return halving.min_epochs or max(1, round(epochs / halving.factor**2))


def rungs_of(halving: Halving, epochs: int) -> list[int]:
    rungs, rung = [], first_rung(halving, epochs)
    while rung < epochs:
        rungs.append(rung)
        rung *= halving.factor
    return rungs


def next_turns(members: Sequence[Standing], max_parallel: int, factor: int = 1) -> list[int]:
    """The numbers of the waiting members to queue.

    The lowest rung goes first, so that each choice is made among as many as can be. The other way
    round, a grid that gets better as it goes would send every trial on to the end.
    """
    due = [member.number for member in members if member.status == "waiting" and not member.costs]
    for rung in range(max(len(member.costs) for member in members)):
        more_may_come = bool(due) or any(
            len(member.costs) <= rung and member.status in (*ACTIVE, "paused") for member in members
        )
        due += _leaving(members, rung, factor, is_full=not more_may_come)
    active = sum(member.status in ACTIVE for member in members)
    return due[: max(0, max_parallel - active)]


def _leaving(members: Sequence[Standing], rung: int, factor: int, *, is_full: bool) -> list[int]:
    arrived = [member for member in members if len(member.costs) > rung]
    # Rounded up in the end, so that even a rung with too few to choose from sends on its best.
    places = math.ceil(len(arrived) / factor) if is_full else len(arrived) // factor
    # One that has failed or was cancelled since gives up its place to the next.
    ranked = sorted(
        (cost, member.number, member)
        for member in arrived
        if (cost := member.costs[rung]) is not None and member.status not in ("failed", "cancelled")
    )
    return [
        number
        for _, number, member in ranked[:places]
        if member.status == "waiting" and len(member.costs) == rung + 1
    ]
