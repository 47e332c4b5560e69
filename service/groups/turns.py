"""Decides which of a group's jobs go on next. Pure: no clock and no database.

With rungs this is asynchronous successive halving (Li et al., 2020): a trial leaves a rung as soon
as it is among the best of those that have reached it so far. Without, jobs just go in order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainport.groups import Halving, MemberStatus

ACTIVE = frozenset({"queued", "running"})


@dataclass(frozen=True)
class Standing:
    number: int
    status: MemberStatus
    costs: Sequence[float | None] = ()
    """At each rung that it has reached. Lower is better."""


def rungs_of(halving: Halving, epochs: int) -> list[int]:
    rungs, rung = [], halving.min_epochs
    while rung < epochs:
        rungs.append(rung)
        rung *= halving.factor
    return rungs


def next_turns(members: Sequence[Standing], max_parallel: int, factor: int = 1) -> list[int]:
    """The numbers of the waiting members to queue: those nearest to the end first."""
    active = sum(member.status in ACTIVE for member in members)
    rungs = range(max(len(member.costs) for member in members))
    due = [number for rung in reversed(rungs) for number in _leaving(members, rung, factor, 0)]
    due += [member.number for member in members if member.status == "waiting" and not member.costs]
    if not due and not active:
        # No more will arrive, so even a rung with too few to choose from sends on its best.
        return [number for rung in rungs for number in _leaving(members, rung, factor, 1)][:1]
    return due[: max(0, max_parallel - active)]


def _leaving(members: Sequence[Standing], rung: int, factor: int, least: int) -> Iterator[int]:
    arrived = [member for member in members if len(member.costs) > rung]
    # One that has failed or was cancelled since gives up its place to the next.
    ranked = sorted(
        (cost, member.number, member)
        for member in arrived
        if (cost := member.costs[rung]) is not None and member.status not in ("failed", "cancelled")
    )
    for _, number, member in ranked[: max(least, len(arrived) // factor)]:
        if member.status == "waiting" and len(member.costs) == rung + 1:
            yield number
