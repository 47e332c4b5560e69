"""A cluster on a simulated clock, which calls a scheduling policy after every event."""

import heapq
import itertools
import random
import time
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from trainport_service.scheduler import plan
from trainport_service.scheduling.model import (
    Demand,
    KnownWorker,
    Plan,
    RunningJob,
    Start,
    WaitingJob,
)

DEVICES_PER_WORKER = 8
OWNERS = [f"owner-{number}" for number in range(8)]
SWEEPER = OWNERS[0]
STOP_SECONDS = 10
RESUME_SECONDS = 30
"""A preempted job holds its devices for both of these, and gets nothing done."""
_OWN_CODE_SHARE = 0.2
"""These jobs borrow nothing."""
_SHAPES = {(1, 1): 50, (2, 1): 20, (4, 1): 15, (8, 1): 10, (12, 2): 2, (16, 2): 2, (32, 4): 1}
"""The share of the jobs that has each number of devices and of nodes."""
_URGENT_SHARE = 0.005
LONGEST_SECONDS = 4 * 3600
_SWEEP_SIZE = 50

Lanes = dict[tuple[str, Demand, bool], list[WaitingJob]]
Policy = Callable[[Lanes, Sequence[KnownWorker]], Plan]


@dataclass(frozen=True)
class Submission:
    at: float
    seconds: float
    job: WaitingJob


@dataclass
class Outcome:
    utilisation: float = 0
    fairness: float = 0
    waits: list[float] = field(default_factory=list)
    light_waits: list[float] = field(default_factory=list)
    urgent_waits: list[float] = field(default_factory=list)
    passed_over: float = 0
    """The longest that a job waited on after a later job of its owner had started."""
    preemptions: int = 0
    pass_seconds: list[float] = field(default_factory=list)


def workload(seed: int, jobs: int, workers: int, load: float) -> list[Submission]:
    draw = random.Random(seed)
    drafts: list[tuple[float, str, Demand, float, int]] = []
    while len(drafts) < jobs:
        is_sweep = draw.random() < 1 / (1 + 2 * _SWEEP_SIZE)
        at, owner = draw.random(), SWEEPER if is_sweep else draw.choice(OWNERS[1:])
        for _ in range(min(_SWEEP_SIZE if is_sweep else 1, jobs - len(drafts))):
            ((devices, nodes),) = draw.choices(list(_SHAPES), list(_SHAPES.values()))
            seconds = min(draw.lognormvariate(7, 1), LONGEST_SECONDS)
            urgency = int(draw.random() < _URGENT_SHARE)
            drafts.append((at, owner, Demand(devices, nodes=nodes), seconds, urgency))
    work = sum(demand.least_devices * seconds for _, _, demand, seconds, _ in drafts)
    span = work / (load * workers * DEVICES_PER_WORKER)
    drafts.sort(key=lambda draft: draft[0])
    submissions = []
    for number, (at, owner, demand, seconds, urgency) in enumerate(drafts):
        asked = replace(demand, runs_code=draw.random() < _OWN_CODE_SHARE)
        job = WaitingJob(f"{number:06}", owner, urgency, asked, urgency, False, asked.may_borrow)
        submissions.append(Submission(at * span, seconds, job))
    return submissions


def fair_share(lanes: Lanes, workers: Sequence[KnownWorker]) -> Plan:
    """The service's own: it sees as much of each lane as `dispatch` would show it."""
    depth = max(16, sum(worker.holders.count(None) for worker in workers) + 2)
    fronts = (lane if is_urgent else lane[:depth] for (_, _, is_urgent), lane in lanes.items())
    return plan(itertools.chain.from_iterable(fronts), workers)


def fifo(lanes: Lanes, workers: Sequence[KnownWorker]) -> Plan:
    """The oldest job goes where it fits best, and while it does not fit, nothing starts."""
    free = {w.id: [index for index, job in enumerate(w.holders) if not job] for w in workers}
    result = Plan()
    for job in heapq.merge(*lanes.values(), key=lambda job: job.id):
        nodes, share = job.demand.nodes, job.demand.least_devices // job.demand.nodes
        roomy = [key for key in free if len(free[key]) >= share]
        if len(roomy) < nodes:
            break
        roomy.sort(key=lambda key: len(free[key]))
        shares = {key: [free[key].pop() for _ in range(share)] for key in roomy[:nodes]}
        result.starts.append(Start(job.id, shares))
    return result


def simulate(submissions: list[Submission], workers: int, policy: Policy) -> Outcome:
    return _Simulation(submissions, workers, policy).run()


class _Simulation:
    def __init__(self, submissions: list[Submission], workers: int, policy: Policy) -> None:
        self._policy = policy
        self._submissions = {each.job.id: each for each in submissions}
        self._seconds_left = {each.job.id: each.seconds for each in submissions}
        self._workers = {
            key: KnownWorker(key, key, "cuda", [None] * DEVICES_PER_WORKER, allows_code=True)
            for key in (f"gpu-{number:02}" for number in range(workers))
        }
        self._lanes: Lanes = defaultdict(list)
        self._reserving: set[str] = set()
        self._running: dict[str, tuple[Start, float]] = {}
        """Each with the time at which it will give up its devices."""
        self._works_from: dict[str, float] = {}
        self._begun: set[str] = set()
        self._span = submissions[-1].at
        self._work = 0.0
        """In device-seconds, up to the last submit."""
        self._held: Counter[str] = Counter()
        self._asked: Counter[str] = Counter()
        self._overtaken_at: dict[str, float] = {}
        self._events = [(each.at, "submit", each.job.id) for each in submissions]
        self._now = 0.0
        self._outcome = Outcome()

    def run(self) -> Outcome:
        span, capacity = self._span, len(self._workers) * DEVICES_PER_WORKER
        fairness = contended = 0.0
        while self._events:
            at, kind, job_id = heapq.heappop(self._events)
            if at <= span and self._asked.total() > self._held.total():
                fairness += (at - self._now) * _jain(self._held, self._asked, capacity)
                contended += at - self._now
            self._now = at
            job = self._submissions[job_id].job
            if kind == "submit":
                self._asked[job.owner] += job.demand.least_devices
                self._enqueue(job)
            elif job_id in self._running and self._running[job_id][1] == at:
                self._release(job)
            if not self._events or self._events[0][0] > at:
                self._make_a_pass()
        assert not any(self._lanes.values()), "some jobs never started"
        self._outcome.utilisation = self._work / (span * capacity)
        self._outcome.fairness = fairness / contended if contended else 1
        return self._outcome

    def _lane(self, job: WaitingJob) -> list[WaitingJob]:
        return self._lanes[job.owner, job.demand, bool(job.urgency)]

    def _enqueue(self, job: WaitingJob) -> None:
        insort(self._lane(job), job, key=lambda job: job.id)

    def _make_a_pass(self) -> None:
        began = time.process_time()
        decided = self._policy(self._lanes, list(self._workers.values()))
        self._outcome.pass_seconds.append(time.process_time() - began)
        for job_id in decided.reserving ^ self._reserving:
            lane = self._lane(self._submissions[job_id].job)
            place = next(place for place, job in enumerate(lane) if job.id == job_id)
            lane[place] = replace(lane[place], reserving=job_id in decided.reserving)
        self._reserving = decided.reserving
        for start in decided.starts:
            self._start(start)
        for job_id in decided.preempt:
            start, end = self._running[job_id]
            self._outcome.preemptions += 1
            self._seconds_left[job_id] = end - max(self._now, self._works_from[job_id])
            self._count_work(self._submissions[job_id].job)
            self._hold(start, self._now + STOP_SECONDS, stopping=True)

    def _count_work(self, job: WaitingJob) -> None:
        if (began := self._works_from.pop(job.id, None)) is not None:
            self._work += max(0, min(self._now, self._span) - began) * job.demand.least_devices

    def _start(self, start: Start) -> None:
        submission, outcome = self._submissions[start.job_id], self._outcome
        job, seconds = submission.job, self._seconds_left.pop(start.job_id)
        self._lane(job).remove(job)
        assert sum(map(len, start.shares.values())) == job.demand.devices
        assert len(start.shares) == job.demand.nodes
        for key, share in start.shares.items():
            assert not any(self._workers[key].holders[index] for index in share)
        self._held[job.owner] += job.demand.least_devices
        is_first = job.id not in self._begun
        self._begun.add(job.id)
        self._works_from[job.id] = self._now + (0 if is_first else RESUME_SECONDS)
        self._hold(start, self._works_from[job.id] + seconds, stopping=False)
        if is_first:
            waited = self._now - submission.at
            outcome.waits.append(waited)
            outcome.light_waits += [waited] * (job.owner != SWEEPER)
            outcome.urgent_waits += [waited] * job.urgency
        since = self._overtaken_at.pop(job.id, self._now)
        outcome.passed_over = max(outcome.passed_over, self._now - since)
        for (owner, _, _), lane in self._lanes.items():
            if lane and owner == job.owner and lane[0].id < job.id and not job.urgency:
                self._overtaken_at.setdefault(lane[0].id, self._now)

    def _hold(self, start: Start, until: float, *, stopping: bool) -> None:
        job = self._submissions[start.job_id].job
        holder = RunningJob(job.id, job.owner, job.priority, job.urgency, stopping, start.lender)
        self._mark(start, holder)
        self._running[job.id] = start, until
        heapq.heappush(self._events, (until, "end", job.id))

    def _release(self, job: WaitingJob) -> None:
        self._mark(self._running.pop(job.id)[0], None)
        self._held[job.owner] -= job.demand.least_devices
        self._count_work(job)
        if job.id in self._seconds_left:
            self._enqueue(job)
        else:
            self._asked[job.owner] -= job.demand.least_devices

    def _mark(self, start: Start, holder: RunningJob | None) -> None:
        for worker_id, devices in start.shares.items():
            worker = self._workers[worker_id]
            holders = [holder if i in devices else job for i, job in enumerate(worker.holders)]
            self._workers[worker_id] = replace(worker, holders=holders)


def _jain(held: Counter[str], asked: Counter[str], capacity: float) -> float:
    """1 when all owners hold the same part of their max-min fair shares."""
    parts, modest_first = [], sorted((+asked).items(), key=lambda item: item[1])
    for served, (owner, devices) in enumerate(modest_first):
        share = min(devices, capacity / (len(modest_first) - served))
        capacity -= share
        parts.append(held[owner] / share)
    return sum(parts) ** 2 / (len(parts) * sum(part**2 for part in parts)) if any(parts) else 1
