"""Several workers for one job, preemption, places and draining, on the real store."""

import pytest

from tests.service.bench import LEASE_SECONDS, Bench
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import exited, offer
from trainport.protocol import NodeState
from trainport_service import queue
from trainport_service.cluster import roster
from trainport_service.cluster.views import all_workers
from trainport_service.errors import Rejection

A, B = offer("a", 1, boot=1), offer("b", 2, boot=1)
ECHO = exited("crashed", peer_lost=True)
ABANDONED = exited("stopped", peer_lost=True)


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as opened:
        yield opened


def spread(bench, **parallel):
    """A job's id, and its parts on `A` and `B`."""
    bench.sync(A), bench.sync(B)
    job_id = bench.submit(parallel={"nodes": 2} | parallel)
    return job_id, *(bench.sync(worker).run[0] for worker in (A, B))


def outlive(bench, survivor, seconds=LEASE_SECONDS + 1):
    for _ in range(seconds):
        bench.wait(1)
        bench.sync(survivor)


def listed(bench):
    return {each.name: each for each in bench.store.read(all_workers, bench.store.leases)}


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "reason", "code"),
    [
        (ECHO, exited("failed", "user_code"), "failed", "user_code"),
        (ECHO, exited("out_of_memory"), "out_of_memory", "out_of_memory"),
        (ECHO, exited("stopped"), "worker_stopped", None),
        (ABANDONED, exited("crashed", "unreachable", peer_lost=True), "crashed", "unreachable"),
        (exited("stopped"), exited("succeeded"), "worker_stopped", None),
        (exited("failed", "stalled"), ABANDONED, "failed", "stalled"),
        (ABANDONED, exited("succeeded"), "worker_stopped", None),
    ],
)
def test_an_attempt_ends_with_its_last_part_and_for_the_true_cause(
    bench, first, second, reason, code, is_reversed
):
    job_id, *parts = spread(bench)
    early, late = list(zip(parts, (first, second), strict=True))[:: -1 if is_reversed else 1]
    bench.report(*early)
    assert bench.job(job_id).attempts[0].finished_at is None
    assert [each.free_devices > 0 for each in listed(bench).values()] == [
        part is early[0] for part in parts
    ]
    bench.report(*late)
    attempt = bench.job(job_id).attempts[0]
    assert (attempt.end_reason, attempt.error and attempt.error.code) == (reason, code)


@pytest.mark.parametrize(
    ("survivors_end", "reason"),
    [
        (ECHO, "worker_lost"),
        (exited("failed", "stalled"), "worker_lost"),
        (exited("succeeded"), "succeeded"),
    ],
)
def test_a_lost_worker_explains_its_peers_trouble_but_undoes_no_success(
    bench, survivors_end, reason
):
    job_id, first, _ = spread(bench)
    bench.report(first, survivors_end)
    outlive(bench, A)
    assert bench.job(job_id).attempts[0].end_reason == reason
    assert bench.job(job_id).attempt == 1


def test_min_devices_applies_after_a_loss_and_until_the_job_is_whole_again(bench):
    job_id, first, _ = spread(bench, min_devices=1)
    bench.report(first, ECHO)
    outlive(bench, A)
    bench.report(bench.sync(A).run[0], exited("crashed"))
    bench.sync(B)
    bench.wait(2)
    sizes = [attempt.placement.world_size for attempt in bench.job(job_id).attempts]
    assert sizes == [3, 1, 3]
    bench.store.write(roster.set_drained, "b", drained=True)
    for worker in (A, B):
        bench.report(bench.sync(worker).run[0], exited("out_of_memory"))
    assert "It would fit with b (draining)" in bench.job(job_id).status_reason


def test_nodes_hear_each_others_latest_state_even_across_a_restart(bench):
    _, first, second = spread(bench)
    assert (list(first.ranks), list(second.ranks)) == ([0], [1, 2])
    unknown, listening = NodeState(), NodeState(serial=2, phase="arrived", port=1234)

    def tell(worker, part, *view):
        return bench.sync(worker, running=[part.id], nodes={part.id: view}).nodes.get(part.id)

    assert tell(A, first, listening, unknown) is None
    tell(A, first, NodeState(serial=1), unknown)
    bench.restart()
    assert tell(B, second, unknown, unknown) == [listening, unknown]
    assert tell(B, second, listening, unknown) is None
    assert tell(B, second) is None
    bench.report(first, exited("failed"))
    assert tell(B, second, listening, unknown)[0].phase == "gone"


def test_preemption_stops_one_job_once_gives_its_devices_away_and_is_no_fault(bench):
    older, newer = (bench.submit(max_attempts=1) for _ in range(2))
    bench.submit()
    parts = {part.job_id: part for part in bench.sync(B).run}
    urgent = bench.submit("root", priority=1)
    bench.restart()
    assert bench.sync(B, running=[part.id for part in parts.values()]).stop == [parts[newer].id]
    assert urgent in bench.job(newer).status_reason
    bench.report(parts[newer], exited("stopped"))
    assert {job.id for job in bench.jobs(status="running")} == {older, urgent}
    displaced = bench.job(newer)
    assert (displaced.queue_position, displaced.attempts[0].end_reason) == (1, "preempted")


def test_a_cancel_outweighs_a_preemption(bench):
    job_id = bench.submit()
    (part,) = bench.sync(A).run
    bench.submit(priority=1)
    bench.store.write(queue.cancel, job_id)
    bench.report(part, exited("stopped"))
    assert bench.job(job_id).status == "cancelled"


def test_a_long_line_of_urgent_jobs_preempts_all_at_once(bench):
    for _ in range(20):
        bench.submit()
    big = offer("big", 20, boot=1)
    running = [part.id for part in bench.sync(big).run]
    for _ in range(20):
        bench.submit(priority=1)
    assert len(bench.sync(big, running=running).stop) == 20


def test_a_reservation_outlasts_a_restart(bench):
    bench.submit()
    bench.sync(B)
    wide = bench.submit(parallel={"devices": 2})
    bench.restart()
    assert bench.job(bench.submit("bob", parallel={"devices": 2})).status == "queued"
    assert "1 of 2 free" in bench.job(wide).status_reason


def test_a_job_borrows_a_kept_device_and_gives_it_back_without_using_an_attempt(bench):
    bench.submit()
    (first,) = bench.sync(B).run
    wide = bench.submit(parallel={"devices": 2})
    narrow = bench.submit("bob", max_attempts=1)
    (borrower,) = bench.sync(B, running=[first.id]).run
    assert borrower.job_id == narrow
    bench.restart()
    later = bench.submit("bob")
    assert bench.sync(B, running=[first.id, borrower.id]).stop == []
    bench.report(first, exited("succeeded"))
    reply = bench.sync(B, running=[borrower.id])
    assert (reply.run, reply.stop) == ([], [borrower.id])
    assert f"borrowed devices for {wide}" in bench.job(narrow).status_reason
    bench.checkpoint(borrower, 7)
    bench.report(borrower, exited("stopped"))
    (part,) = bench.sync(B).run
    assert part.job_id == wide
    bench.report(part, exited("succeeded"))
    run = {part.job_id: [each.step for each in part.checkpoints] for part in bench.sync(B).run}
    assert run == {narrow: [7], later: []}
    assert bench.job(narrow).attempts[0].end_reason == "preempted"


def test_released_devices_go_to_the_next_job_while_the_results_are_stored(bench):
    first, second = bench.submit(), bench.submit()
    (part,) = bench.sync(A).run
    bench.report(part, {"type": "released"})
    reply = bench.sync(A, running=[part.id])
    assert ([each.job_id for each in reply.run], reply.kill) == ([second], [])
    assert listed(bench)["a"].devices[0].job_id == second
    bench.checkpoint(part, 3)
    assert bench.job(first).status == "running"
    bench.report(part, exited("succeeded"))
    assert (bench.job(first).status, listed(bench)["a"].free_devices) == ("succeeded", 0)
    bench.report(reply.run[0], {"type": "released"})
    assert (bench.job(second).status, listed(bench)["a"].free_devices) == ("running", 1)


def test_a_place_counts_the_owners_queued_jobs_by_priority_and_age(bench):
    paused = bench.submit()
    bench.store.write(queue.pause, paused)
    ids = [bench.submit(), bench.submit("bob"), *(bench.submit(priority=p) for p in (-1, 5, 0))]
    expected = [None, 2, 1, 4, 1, 3]
    assert [bench.job(job_id).queue_position for job_id in (paused, *ids)] == expected
    assert [job.queue_position for job in bench.jobs()] == expected[::-1]

    def cancel_and_fail(change):
        queue.cancel(change, ids[0])
        raise Rejection(409, "undone", "The transaction is rolled back.")

    with pytest.raises(Rejection):
        bench.store.write(cancel_and_fail)
    assert [job.queue_position for job in bench.jobs()] == expected[::-1]


def test_auto_waits_five_minutes_for_a_gpu_worker_to_come_back(bench):
    gpu = offer("gpu", accelerator="cuda", boot=1)
    bench.sync(gpu), bench.sync(A), bench.sync(gpu, leaving=True)
    job_id = bench.submit()
    for _ in range(14):
        bench.wait(21), bench.sync(A)
    assert "Waiting for a GPU" in bench.job(job_id).status_reason
    bench.wait(7)
    assert bench.job(job_id).status == "running"


def test_a_drain_lets_jobs_finish_and_outlasts_restarts_of_both_sides(bench):
    bench.submit()
    (part,) = bench.sync(B).run
    bench.store.write(roster.set_drained, "b", drained=True)
    assert bench.sync(B, running=[part.id]).stop == []
    bench.restart()
    assert bench.sync(B | {"boot": 2}).run == []
    assert (listed(bench)["b"].status, listed(bench)["b"].free_devices) == ("draining", 0)
    bench.store.write(roster.set_drained, "b", drained=False)
    assert len(bench.sync(B | {"boot": 2}).run) == 1


def test_offline_workers_do_not_pile_up_but_a_drained_one_is_remembered(bench, monkeypatch):
    monkeypatch.setattr(roster, "MAX_OFFLINE_KEPT", 1)
    job_id = bench.submit()
    for name in "01234":
        bench.wait(1)
        bench.sync(offer(name, boot=1))
        bench.store.write(roster.set_drained, name, drained=name == "1")
        bench.sync(offer(name, boot=1), leaving=True)
    assert list(listed(bench)) == ["1", "3", "4"]
    assert bench.job(job_id).attempts[0].placement.workers[0].name == "0"


def test_a_worker_is_not_forgotten_while_its_end_is_still_needed(bench):
    spread(bench)
    outlive(bench, A)
    with pytest.raises(Rejection, match="still ending"):
        bench.store.write(roster.forget, "b")


def test_workers_are_drained_and_deleted_by_name_or_id(service, refused):
    worker = service.fake("rack/1")
    path = f"/v1/workers/{service.worker('rack/1')['id']}"
    drained = service.call("POST", "/v1/workers/rack%2F1/drain").json()
    assert (drained["status"], drained["drained"]) == ("draining", True)
    assert service.call("POST", f"{path}/undrain").json()["status"] == "online"
    problem = refused(service.http.post("/v1/workers/rack1/drain"), 404, "not_found")
    assert "Did you mean 'rack/1'?" in problem["detail"]
    refused(service.http.post("/v1/workers/%00/drain"), 404, "not_found")
    refused(service.http.delete(path), 409, "worker_online")
    worker.sync(leaving=True)
    refused(service.http.delete("/v1/workers/rack%2F1%2F"), 404, "not_found")
    service.call("DELETE", path)
    refused(service.http.delete(path), 404, "not_found")


def test_a_gpus_use_is_shown_while_its_worker_is_online(service):
    def shown(name):
        devices = service.worker(name)["devices"]
        return [(each["utilization_percent"], each["memory_used_bytes"]) for each in devices]

    gpus, _ = service.fake("gpu", accelerator="cuda"), service.fake("cpu")
    usage = [{"utilization_percent": 97, "memory_used_bytes": 2**33}, {"memory_used_bytes": 0}]
    gpus.sync(usage=usage)
    assert shown("gpu") == [(97, 2**33), (None, 0)]
    gpus.sync(usage=usage, leaving=True)
    assert shown("gpu") == shown("cpu") == [(None, None)] * 2


@pytest.mark.parametrize(
    ("parallel", "field"),
    [
        ({"nodes": 2, "strategy": "dp"}, "nodes"),
        ({"nodes": 2, "device_ids": [0, 1]}, "nodes"),
        ({"nodes": 3, "devices": 2}, "devices"),
        ({"nodes": 2, "workers": ["a", "a"]}, "workers"),
        ({"devices": 2, "min_devices": 3}, "min_devices"),
        ({"strategy": "single", "min_devices": 1}, "min_devices"),
    ],
)
def test_a_spread_that_cannot_be_is_refused(service, parallel, field):
    reply = service.http.post("/v1/jobs", json=TINY_JOB | {"parallel": parallel})
    assert (reply.status_code, reply.json()["errors"][0]["field"]) == (422, f"parallel.{field}")
