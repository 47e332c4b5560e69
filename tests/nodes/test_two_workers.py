"""One job on two real workers, which meet on loopback as they would across a network."""

import re
import signal

import psutil
import pytest
from filelock import FileLock

from tests.nodes.jobs import EXACT_JOB, SLOWLY, end_reasons, last_weights
from tests.support.cluster import ENDLESS_JOB, TINY_JOB, Cluster, on, ranks_of, wait_until
from tests.support.plain_loop import assert_matches_plain_loop

SPREAD = on("ddp", 3, nodes=2)
SHORT_JOB = TINY_JOB | SPREAD | {"epochs": 10}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """`a` has rank 0, and `b` has ranks 1 and 2."""
    with Cluster(tmp_path_factory.mktemp("pair"), lease_seconds=5) as cluster:
        cluster.a = cluster.add_worker("a", cpu_devices=1, wait=False)
        cluster.b = cluster.add_worker("b", cpu_devices=2, advertise_host="127.0.0.2")
        cluster.a.wait_for_output("is online")
        cluster.exact = cluster.run(EXACT_JOB)
        yield cluster


def assert_exact(pair, job):
    assert last_weights(pair, job) == last_weights(pair, pair.exact)


def start_training(pair, spec):
    job_id = pair.submit(spec)
    wait_until(lambda: pair.job(job_id)["checkpoint"], "a checkpoint")
    return job_id


def order(pair, verb, job_id):
    pair.call("POST", f"/v1/jobs/{job_id}/{verb}")
    return pair.wait(job_id)


def test_a_job_over_two_unequal_workers_gives_the_losses_of_one_device(pair):
    job = pair.run(SHORT_JOB | {"batch_size": 32, "epochs": 5})
    assert_matches_plain_loop(pair, job)
    placed = [(each["name"], each["devices"]) for each in job["placement"]["workers"]]
    assert placed == [("a", ["cpu:0"]), ("b", ["cpu:0", "cpu:1"])]
    assert set(re.findall(r"\[rank (\d)\]", pair.logs(job["id"]))) == {"0", "1", "2"}


def test_ranks_do_not_listen_on_every_interface_and_all_end_on_cancel(pair):
    job_id = start_training(pair, ENDLESS_JOB | SPREAD | {"checkpoint_every_seconds": 0.1})
    listening = {
        connection.laddr.ip
        for rank in ranks_of(pair.a) + ranks_of(pair.b)
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    assert end_reasons(order(pair, "cancel", job_id)) == ["cancelled"]
    assert ranks_of(pair.a) + ranks_of(pair.b) == []


@pytest.mark.parametrize("rank", [0, 2])
def test_the_error_is_that_of_the_rank_that_raised_on_either_worker(pair, rank):
    job = pair.wait(pair.submit(SHORT_JOB | {"tags": [f"spy:fail:{rank}"]}))
    assert (job["status"], job["attempt"], job["error"]["rank"]) == ("failed", 1, rank)
    assert job["error"]["message"] == "ValueError: the spy says no"


def test_a_stall_on_one_worker_puts_the_stacks_of_both_in_the_log(pair):
    job = pair.wait(pair.submit(SHORT_JOB | {"stall_seconds": 2, "tags": ["spy:hang_here:2"]}))
    assert job["error"]["code"] == "stalled"
    logs = pair.logs(job["id"])
    assert re.search(r"\[rank 2\].* in hang_here", logs)
    assert all(re.search(rf"\[rank {rank}\].* \d+ in _train\n", logs) for rank in range(3))


def test_a_node_may_take_any_time_to_load_its_data_but_not_to_connect(pair):
    spec = {"dataset": "fashion_mnist", "model": "linear", "epochs": 1}
    cache = pair.b.settings["data_dir"] / "cache"
    for decoded in cache.glob("files/fashion_mnist-*"):
        decoded.unlink()
    with FileLock(cache / "fashion_mnist.lock"):
        job_id = pair.submit(spec | SPREAD | {"stall_seconds": 2})
        held = pair.call("GET", f"/v1/jobs/{job_id}", params={"wait": 3}).json()
        (leader,) = ranks_of(pair.a)
        wait_until(leader.net_connections, "rank 0 to listen")
        leader.suspend()
    assert (held["status"], held["progress"]["step"]) == ("running", 0)
    job = pair.wait(job_id)
    assert end_reasons(job) == ["crashed", "succeeded"]
    assert "(b) did not connect in 2 s" in job["attempts"][0]["error"]["message"]


def test_neither_a_pause_nor_an_urgent_job_costs_a_step(pair):
    job_id = start_training(pair, EXACT_JOB | SPREAD | SLOWLY)
    paused = order(pair, "pause", job_id)
    assert paused["checkpoint"]["step"] == paused["progress"]["step"]
    pair.call("POST", f"/v1/jobs/{job_id}/resume")
    wait_until(lambda: pair.job(job_id)["progress"]["step"] > paused["progress"]["step"], "a step")
    pair.run(TINY_JOB | {"priority": 1})
    job = pair.wait(job_id)
    assert end_reasons(job) == ["paused", "preempted", "succeeded"]
    assert_exact(pair, job)
    events = pair.events(job_id)
    epochs = [event["data"]["epoch"] for event in events if event["type"] == "epoch"]
    assert epochs == [1, 2, 3, 4, 5, 6]
    stopped_at = [e["data"]["step"] for e in events if (e["type"], e["attempt"]) == ("progress", 2)]
    assert re.findall(r"rank 0.* from step (\d+)", pair.logs(job_id))[2] == str(stopped_at[-1])


def test_sharded_ranks_on_both_workers_store_their_parts_and_outlast_a_kill(pair):
    job_id = start_training(pair, EXACT_JOB | SLOWLY | on("fsdp", 3, nodes=2))
    ranks_of(pair.b)[-1].kill()
    wait_until(lambda: pair.logs(job_id).count("from step") == 6, "the second attempt")
    assert "from step 0" not in pair.logs(job_id).split("from step 0\n", 3)[-1]
    assert order(pair, "pause", job_id)["status"] == "paused"
    pair.call("POST", f"/v1/jobs/{job_id}/resume", json=on("fsdp", 2, nodes=1))
    calm = pair.run(EXACT_JOB | on("fsdp", 1))
    assert last_weights(pair, pair.wait(job_id)) == last_weights(pair, calm)


def test_a_rank_that_is_killed_is_blamed_rather_than_its_peers(pair):
    job_id = start_training(pair, EXACT_JOB | SPREAD | SLOWLY)
    ranks_of(pair.b)[0].kill()
    job = pair.wait(job_id)
    assert "Rank 1 was ended by signal 9" in job["attempts"][0]["error"]["message"]
    assert_exact(pair, job)


@pytest.mark.parametrize(
    ("victim", "number", "reason"),
    [("b", signal.SIGTERM, "worker_stopped"), ("a", signal.SIGKILL, "worker_lost")],
)
def test_with_min_devices_losing_a_worker_leaves_the_weights_identical(
    pair, victim, number, reason
):
    if pair.b.process.poll() is not None:
        pair.b.start()
        pair.b.wait_for_output("is online")
    job_id = start_training(pair, EXACT_JOB | SLOWLY | on("ddp", 3, nodes=2, min_devices=1))
    getattr(pair, victim).process.send_signal(number)
    job = pair.wait(job_id)
    getattr(pair, victim).process.wait(30)
    assert end_reasons(job) == [reason, "succeeded"]
    assert victim not in [worker["name"] for worker in job["placement"]["workers"]]
    assert job["spec"]["parallel"]["devices"] == 3
    assert re.findall(r"from step (\d+)", pair.logs(job_id))[-1] != "0"
    assert_exact(pair, job)
