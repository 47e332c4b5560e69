"""One run: jobs under faults, the same jobs in calm, and the outcome.

The seed fixes the jobs and the order of the faults. Where each one lands depends on timing.
"""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import psutil

from tests.chaos import checks
from tests.chaos.bucket_faults import BUCKET_FAULTS
from tests.chaos.faults import WEIGHTS, draw_faults, fill_disk
from tests.chaos.jobs import calm_twin
from tests.chaos.lab import Lab
from tests.support.cluster import wait_until

_BACKLOG = 4
_SECONDS_BETWEEN_FAULTS = (0.1, 0.7)
_SECONDS_FOR_A_JOB = 120
_SECONDS_TO_TIDY = 15


@dataclass
class Outcome:
    jobs: int = 0
    epochs: int = 0
    faults: Counter = field(default_factory=Counter)
    attempts: Counter = field(default_factory=Counter)
    """By why they ended."""
    problems: list = field(default_factory=list)
    left_out: list = field(default_factory=list)
    """The kinds of fault that need a right which this account lacks."""


def run(
    folder,
    *,
    seed,
    jobs,
    faults,
    s3=False,
    kinds=tuple(WEIGHTS),
    on_fault=lambda number, name: None,
):
    """More jobs than asked for are run if the faults would otherwise have nothing to hit."""
    outcome = Outcome()
    kinds = [kind for kind in kinds if s3 or kind not in BUCKET_FAULTS]
    with Lab(folder, Random(f"jobs {seed}"), s3) as lab:
        lab.start()
        if not all(lab.disks.values()):
            outcome.left_out = [kind for kind in kinds if kind is fill_disk]
            kinds = [kind for kind in kinds if kind is not fill_disk]
        try:
            _strike(lab, seed, jobs, faults, kinds, outcome.faults, on_fault)
            _let_finish(lab)
            outcome.problems += _judge(lab, outcome)
        except (AssertionError, TimeoutError) as error:
            outcome.problems.append(f"the run broke off: {error}")
    outcome.jobs = len(lab.specs)
    outcome.problems += _lasting(lambda: checks.stray_processes(lab.processes()))
    outcome.problems += checks.tracebacks([lab.cluster.service, *lab.cluster.workers])
    for process in lab.processes():
        process.kill()
    return outcome


def _strike(lab, seed, jobs, faults, kinds, counts, on_fault):
    """Go on until enough faults have hit, and the last job has had some."""
    random = Random(f"targets {seed}")

    def hits(fault):
        lab.restart_workers()
        while len(lab.unfinished()) < min(_BACKLOG, jobs):
            lab.submit()
        with suppress(psutil.NoSuchProcess):
            return fault(lab, random)
        return False

    for number, fault in enumerate(draw_faults(Random(f"faults {seed}"), kinds), start=1):
        wait_until(lambda: hits(fault), f"a target for {fault.__name__}", _SECONDS_FOR_A_JOB)  # noqa: B023
        counts[fault.__name__] += 1
        on_fault(number, fault.__name__)
        if number >= faults and len(lab.specs) >= jobs:
            return
        time.sleep(random.uniform(*_SECONDS_BETWEEN_FAULTS))


def _let_finish(lab):
    lab.await_calm()
    while left := lab.unfinished():
        wait_until(lambda: lab.unfinished() != left, f"any of {left} to end", _SECONDS_FOR_A_JOB)


def _judge(lab, outcome):
    cluster = lab.cluster
    listed = [job.id for job in lab.submitter.jobs()]
    yield from checks.lost_or_doubled(lab.specs, listed)
    calm_ids = {
        job_id: cluster.submit(calm_twin(spec))
        for job_id, spec in lab.specs.items()
        if job_id in listed
    }
    for job_id, calm_id in calm_ids.items():
        cluster.wait(calm_id, _SECONDS_FOR_A_JOB)
        events = lab.submitter.events(job_id)
        yield from checks.differences(cluster, job_id, calm_id)
        yield from checks.broken_events(job_id, events, lab.streamed[job_id])
        yield from checks.lost_progress(job_id, events)
        outcome.epochs += len(cluster.metrics(job_id))
        outcome.attempts.update(
            attempt["end_reason"] for attempt in cluster.job(job_id)["attempts"]
        )
    yield from _lasting(
        lambda: checks.stray_files(lab.folder, lab.temporary_dir, lab.seaweed, lab.place)
    )
    yield from _lasting(lambda: checks.stray_processes(lab.processes(), _idle_pids(cluster)))


def _idle_pids(cluster):
    """The programs, and one fork server for each worker."""
    pids = [program.process.pid for program in (cluster.service, *cluster.workers)]
    return pids + [child.pid for pid in pids[1:] for child in psutil.Process(pid).children()[:1]]


def _lasting(check):
    """What a check still finds once there has been time to tidy up."""
    with suppress(TimeoutError):
        wait_until(lambda: not list(check()), "tidiness", _SECONDS_TO_TIDY)
    return list(check())
