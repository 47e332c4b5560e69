"""Whatever users, workers and the clock do, in whatever order, the queue stays sound."""

import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.service.bench import LEASE_SECONDS, Bench
from tests.support.fake_worker import epoch, exited, offer, started
from trainport.refusal import Refusal
from trainport.resources import AT_REST, ENDED
from trainport.spec import ResumeRequest
from trainport_service import events, queue
from trainport_service.cluster import roster
from trainport_service.cluster.views import all_workers
from trainport_service.errors import Rejection

SIZES = {"small": 1, "large": 3}
NAMES = st.sampled_from(list(SIZES))
PICKS = st.integers(0, 5)
PARALLELS = st.sampled_from(
    [
        *({}, {"devices": 2}, {"devices": "all"}, {"device_ids": [2, 0]}, {"workers": ["small"]}),
        *({"nodes": 2}, {"nodes": 2, "devices": 2}, {"nodes": 2, "devices": 3, "min_devices": 2}),
    ]
)
NEXT_STATUSES = {
    "queued": {"running", "paused", "cancelled"},
    "running": {"queued", "paused", *ENDED},
    "paused": {"queued", "cancelled"},
} | {status: {"queued"} for status in ENDED}


class Queue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.bench = Bench(Path(self.folder.name))
        self.boots = dict.fromkeys(SIZES, 1)
        self.running = {name: {} for name in SIZES}
        """What each worker believes that it runs."""
        self.job_ids = []
        self.ended = {}
        self.drained_at = {}
        """For each drained worker, the attempts that had begun by then."""

    @initialize(parallels=st.lists(PARALLELS, min_size=2, max_size=4))
    def begin_busy(self, parallels):
        for name in SIZES:
            self.sync(name)
        for parallel in parallels:
            self.submit("ann", parallel, 0, 2)
        for name in SIZES:
            self.sync(name)

    @rule(owner=st.sampled_from(["ann", "bob"]), parallel=PARALLELS, priority=PICKS, tries=PICKS)
    def submit(self, owner, parallel, priority, tries):
        fields = {"parallel": parallel, "priority": priority, "max_attempts": 1 + tries}
        self.job_ids.append(self.bench.submit(owner, micro_batch_size=2, **fields))

    @rule(pick=PICKS, order=st.sampled_from([queue.cancel, queue.pause]))
    def stop(self, pick, order):
        self.bench.store.write(order, self.job_ids[pick % len(self.job_ids)])

    @rule(pick=PICKS, parallel=st.none() | PARALLELS, more=st.booleans())
    def resume(self, pick, parallel, more):
        job = self.bench.job(self.job_ids[pick % len(self.job_ids)])
        request = ResumeRequest(parallel=parallel, epochs=job.spec["epochs"] + more)
        with suppress(Rejection, Refusal):
            self.bench.store.write(queue.resume, job.id, request)
            self.ended.pop(job.id, None)

    @precondition(lambda self: self.ended and len(self.job_ids) > 1)
    @rule()
    def delete(self):
        job_id, _ = self.ended.popitem()
        self.bench.store.write(queue.delete, job_id)
        self.job_ids.remove(job_id)

    @rule(name=NAMES, mishap=st.sampled_from([None, None, None, "reply lost", "leaving", "reboot"]))
    def sync(self, name, mishap=None):
        running = self.running[name]
        if mishap == "reboot":
            self.boots[name] += 1
            running.clear()
        worker = offer(name, SIZES[name], boot=self.boots[name])
        reply = self.bench.sync(worker, running=list(running), leaving=mishap == "leaving")
        if mishap != "reply lost":
            for assignment_id in reply.kill:
                del running[assignment_id]
            running |= {assignment.id: assignment for assignment in reply.run}
            in_use = [device for assignment in running.values() for device in assignment.devices]
            assert len(in_use) == len(set(in_use))

    @rule(name=NAMES, drained=st.booleans())
    def drain(self, name, drained):
        self.bench.store.write(roster.set_drained, name, drained=drained)
        if drained:
            self.drained_at[name] = self.attempts_on(name)
        else:
            self.drained_at.pop(name, None)

    def attempts_on(self, name):
        return {
            (job.id, attempt.number)
            for job in self.bench.jobs()
            for attempt in job.attempts
            if name in [worker.name for worker in attempt.placement.workers]
        }

    @precondition(lambda self: any(self.running.values()))
    @rule(
        pick=PICKS,
        outcome=st.sampled_from(
            [None, "succeeded", "stopped", "failed", "crashed", "out_of_memory"]
        ),
    )
    def train(self, pick, outcome):
        begun = [(name, one) for name, all_ in self.running.items() for one in all_.values()]
        name, assignment = begun[pick % len(begun)]
        with suppress(Rejection):
            if assignment.node == 0:
                self.bench.report(assignment, started(), epoch(1))
                self.bench.checkpoint(assignment, pick)
            if outcome:
                self.bench.report(assignment, exited(outcome))
        if outcome:
            del self.running[name][assignment.id]

    @rule(seconds=st.sampled_from([1, 20, LEASE_SECONDS]), restart=st.booleans())
    def wait(self, seconds, restart):
        if restart:
            self.bench.restart()
        self.bench.wait(seconds)

    @invariant()
    def the_queue_is_sound(self):
        jobs = self.bench.jobs()
        assert sorted(job.id for job in jobs) == self.job_ids
        self.no_device_is_given_twice(jobs)
        queued = [job for job in jobs if job.status == "queued"]
        queued.sort(key=lambda job: (-job.spec["priority"], job.id))
        for owner in {job.owner for job in queued}:
            places = [job.queue_position for job in queued if job.owner == owner]
            assert places == list(range(1, len(places) + 1))
        for name, before in self.drained_at.items():
            assert self.attempts_on(name) <= before
        for job in jobs:
            self.it_was_placed_whole_and_displaced_only_by_its_betters(job, jobs)
            assert job.status == self.ended.get(job.id, job.status), "left a final state"
            if job.status in ENDED:
                self.ended[job.id] = job.status
            open_attempts = [attempt for attempt in job.attempts if not attempt.finished_at]
            assert len(open_attempts) == (job.status == "running")
            assert job.status != "queued" or job.status_reason
            self.the_events_tell_its_story(job)

    def no_device_is_given_twice(self, jobs):
        placed = [
            (worker.name, device, job.id)
            for job in jobs
            if job.status == "running"
            for worker in job.placement.workers
            for device in worker.devices
        ]
        held = [
            (worker.name, device.id, device.job_id)
            for worker in self.bench.store.read(all_workers, self.bench.store.leases)
            if worker.status != "offline"
            for device in worker.devices
            if device.job_id
        ]
        assert len({entry[:2] for entry in held}) == len(held)
        # The workers of one attempt give their devices back one by one.
        spread = {job.id for job in jobs if job.placement and len(job.placement.workers) > 1}
        assert set(held) <= set(placed)
        assert {entry[2] for entry in set(placed) - set(held)} <= spread
        assert {entry[2] for entry in placed} == {entry[2] for entry in held}

    def it_was_placed_whole_and_displaced_only_by_its_betters(self, job, jobs):
        if job.status == "running":
            asked, given = job.spec["parallel"], job.placement
            if (given.world_size, len(given.workers)) != (asked["devices"], asked["nodes"]):
                assert asked["min_devices"] <= given.world_size <= asked["devices"]
                assert {each.end_reason for each in job.attempts} & {
                    "worker_lost",
                    "worker_stopped",
                }
            for other in jobs:
                if f"urgent {other.id}" in (job.status_reason or ""):
                    assert other.spec["priority"] > job.spec["priority"]

    def the_events_tell_its_story(self, job):
        log = self.bench.store.read(events.read, job.id, 0, 1000).events
        assert [event.id for event in log] == list(range(1, len(log) + 1))
        statuses = [event.data.status for event in log if event.type == "status"]
        assert statuses[-1] == job.status
        assert all(after in NEXT_STATUSES[before] for before, after in pairwise(statuses))

    def teardown(self):
        """No job is stuck: with healthy workers, every one that is not paused comes to its end."""
        with self.folder, self.bench:
            for name in SIZES:
                self.sync(name, "reboot")
                self.drain(name, drained=False)
            for _ in range(2 * len(self.job_ids) + 10):
                while any(self.running.values()):
                    self.train(0, "succeeded")
                if not (left := [job for job in self.bench.jobs() if job.status not in AT_REST]):
                    break
                self.bench.wait(5)
                for name in SIZES:
                    self.sync(name)
            assert left == []


TestQueue = Queue.TestCase
TestQueue.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)
