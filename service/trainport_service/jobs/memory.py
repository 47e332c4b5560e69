"""A job's memory: whether it is worth an estimate, and what follows from one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from sqlmodel import Session, select

from trainport.defaults.parallel import place
from trainport.memory import MemoryProfile, Setup, estimate, in_words
from trainport.memory_choices import Room, advice, applied, changes_in_words, choose, most_frugal
from trainport.resources import JobError, JobWarning
from trainport.script_spec import AnyResolved
from trainport.spec import ResolvedSpec
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.scheduling import room
from trainport_service.scheduling.known import known_worker
from trainport_service.scheduling.lanes import demand_in, need_of
from trainport_service.scheduling.model import Demand, KnownWorker
from trainport_service.scheduling.suitability import suitable
from trainport_service.tables import AttemptRow, JobRow, WorkerRow


def all_workers(session: Session) -> list[KnownWorker]:
    now = datetime.now(UTC)
    return [known_worker(row, now) for row in session.exec(select(WorkerRow))]


def as_if_sound(workers: Sequence[KnownWorker]) -> list[KnownWorker]:
    return [replace(w, status="online", long_gone=False, withdrawn={}) for w in workers]


def best_room(
    spec: ResolvedSpec, profile: MemoryProfile, workers: Sequence[KnownWorker]
) -> Room | None:
    """None if no worker could run it whatever its size, or none tells its memory."""
    demand = replace(demand_in(spec), accelerator=profile.accelerator)
    for asking in (replace(demand, memory=need_of(spec, profile)), demand):
        for seen in (workers, as_if_sound(workers)):
            if not isinstance(pools := suitable(asking, seen), str):
                return room.roomiest(demand, pools)
    return None


def refusal(
    spec: ResolvedSpec, profile: MemoryProfile, workers: Sequence[KnownWorker]
) -> JobError | None:
    """If it is sure to fit no known worker, be that online or not, even at its most frugal."""
    found = best_room(spec, profile, workers)
    if not found or has_a_place(replace(demand_in(spec), memory=need_of(spec, profile)), workers):
        return None
    needed = estimate(profile, most_frugal(spec, profile, found.devices)).peak
    where = "its device" if found.devices == 1 else f"each of its {found.devices} devices"
    message = (
        f"It needs about {in_words(needed)} on {where} even with the smallest micro-batches, and "
        f"the most that the workers can give is {in_words(found.device_bytes)}. To make it fit, "
        f"do one of these. {' '.join(advice(spec, profile, found))}"
    )
    return JobError(code="out_of_memory", message=message)


def has_a_place(demand: Demand, workers: Sequence[KnownWorker]) -> bool:
    views = workers, as_if_sound(workers)
    return any(not isinstance(suitable(demand, seen), str) for seen in views)


def fitted(
    change: Change, job: JobRow, spec: AnyResolved, shares: Sequence[tuple[WorkerRow, list[int]]]
) -> AnyResolved:
    """The spec of a job that is about to start, with what it leaves open chosen so that it fits."""
    profile, kind = job.memory_profile, shares[0][0].offer.accelerator
    if not (profile and profile.accelerator == kind and isinstance(spec, ResolvedSpec)):
        return spec
    team = [known_worker(worker, change.now) for worker, _ in shares]
    size = room.smallest_share(team, {worker.id: devices for worker, devices in shares})
    last = change.session.get(AttemptRow, (job.id, job.attempt))
    may_cut = spec.micro_batch_size is None or bool(last and last.end_reason == "out_of_memory")
    if size == math.inf:
        return spec
    given = Room(sum(len(devices) for _, devices in shares), int(size))
    has_bf16 = all(worker.has_bf16 for worker in team)
    spec = place(spec, devices=given.devices, accelerator=kind, has_bf16=has_bf16)
    asked = Setup.of(spec, profile, given.devices)
    chosen = choose(spec, profile, given, may_cut=may_cut)
    if chosen != asked:
        message = (
            f"It would take about {in_words(estimate(profile, asked).peak)} of a device's "
            f"{in_words(size)}, so Trainport has set {changes_in_words(asked, chosen)}."
        )
        events.warn(change, job, JobWarning(code="fitted_to_memory", message=message))
    return applied(spec, asked, chosen)
