"""Whatever a rank does, the job's status tells the truth and nothing is left behind."""

import json
import re
import resource
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest
from filelock import FileLock

from tests.support.cluster import (
    ENDLESS_JOB,
    TINY_JOB,
    is_alive,
    on,
    ranks_of,
    wait_until,
    warm_processes_of,
)
from tests.support.plain_loop import assert_matches_plain_loop
from trainport.protocol import MAX_LOG_BYTES_PER_RANK

LONGER_JOB = TINY_JOB | {"epochs": 10}


@pytest.fixture
def worker(cluster):
    worker = cluster.workers[0]
    yield worker
    servers = psutil.Process(worker.process.pid).children
    # Other tests' models may still be warm, each under a supervisor.
    wait_until(
        lambda: len(worker.descendants()) == len(servers()) + 2 * len(warm_processes_of(worker)),
        "only fork servers and warm models to be left",
    )
    scratch = worker.settings["data_dir"].glob
    wait_until(
        lambda: all(path.name.startswith("warm-") for path in scratch("workers/*/scratch/*")),
        "a scratch folder with nothing of a job's",
    )


def start_training(cluster, spec):
    job_id = cluster.submit(spec)
    wait_until(lambda: cluster.job(job_id)["progress"]["step"], "a step")
    return job_id


def cancel(cluster, job_id):
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    assert cluster.wait(job_id)["status"] == "cancelled"


def test_two_ddp_jobs_run_at_once_with_torchs_usual_port_taken(cluster, worker):
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", 29500)))
        first = start_training(cluster, ENDLESS_JOB | on("ddp", 2))
        second = cluster.run(TINY_JOB | on("ddp", 1))
    listening = [
        connection.laddr.ip
        for rank in ranks_of(worker)
        for connection in rank.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    assert cluster.job(first)["status"] == "running"
    assert second["placement"]["workers"][0]["devices"] == ["cpu:2"]
    cancel(cluster, first)


def test_a_job_gives_up_cores_to_a_newcomer_and_gets_them_back(cluster, worker):
    job_id = start_training(cluster, ENDLESS_JOB | {"tags": ["spy:threads"]})

    def threads():
        return int(re.findall(r"threads (\d+)", cluster.logs(job_id))[-1])

    cores = threads()
    other = cluster.submit(ENDLESS_JOB)
    wait_until(lambda: threads() == max(1, cores // 2), "half of the cores")
    cancel(cluster, other)
    wait_until(lambda: threads() == cores, "all of the cores")
    cancel(cluster, job_id)
    assert cores > 1 or len(psutil.Process().cpu_affinity()) == 1


def test_a_rank_starts_warm_and_sees_no_setting_of_the_workers(cluster, worker):
    job = cluster.run(TINY_JOB | on("ddp", 2) | {"tags": ["spy:imports", "spy:environment"]})
    logs = cluster.logs(job["id"])
    imported = json.loads(re.findall(r"imported (.*)", logs)[-1])
    assert not [name for name in imported if name.startswith(("torch._dynamo", "trainport"))]
    names, visible_gpus = re.search(r"environment (.*\]) (.*)", logs).groups()
    assert not [name for name in json.loads(names) if name.startswith("TRAINPORT_")]
    assert "HF_TOKEN" in json.loads(names)
    assert visible_gpus == "''"


def test_the_error_is_that_of_the_rank_that_raised(cluster, worker):
    job = cluster.wait(cluster.submit(LONGER_JOB | on("ddp", 3) | {"tags": ["spy:fail:1"]}))
    assert (job["status"], job["attempt"], job["error"]["rank"]) == ("failed", 1, 1)
    assert job["error"]["message"] == "ValueError: the spy says no"
    assert "in fail" in job["error"]["traceback"]


def test_a_rank_that_exits_with_zero_is_no_success(cluster, worker):
    job = cluster.wait(cluster.submit(TINY_JOB | on("ddp", 2) | {"tags": ["spy:quit_quietly:1"]}))
    assert (job["status"], job["error"]["rank"]) == ("failed", 1)


def test_a_hung_rank_ends_as_stalled_with_every_stack_in_the_log(cluster, worker):
    spec = LONGER_JOB | on("ddp", 2) | {"stall_seconds": 2, "tags": ["spy:hang_here:1"]}
    job = cluster.wait(cluster.submit(spec))
    assert job["error"]["code"] == "stalled"
    logs = cluster.logs(job["id"])
    assert re.search(r"\[rank 1\].* in hang_here", logs)
    assert re.search(r"\[rank 0\].* in _train\n", logs)


def test_waiting_for_a_dataset_is_no_stall(cluster, worker):
    with FileLock(worker.settings["data_dir"] / "cache" / "cifar100.lock"):
        job_id = cluster.submit({"dataset": "cifar100", "stall_seconds": 1})
        held = cluster.call("GET", f"/v1/jobs/{job_id}", params={"wait": 3}).json()
    assert held["status"] == "running"
    assert cluster.wait(job_id)["error"]["code"] == "dataset_unavailable"


def test_compiling_is_no_stall_and_changes_no_result(cluster, worker):
    job = cluster.run(TINY_JOB | on("ddp", 2) | {"compile": True, "stall_seconds": 3})
    assert_matches_plain_loop(cluster, job)


def test_a_process_that_detaches_itself_ends_with_the_job(cluster, worker):
    job = cluster.run(TINY_JOB | {"tags": ["spy:detach"]})
    assert not psutil.pid_exists(int(re.search(r"detached (\d+)", cluster.logs(job["id"]))[1]))


def test_a_flooded_log_is_capped_and_keeps_its_end(cluster, worker):
    logs = cluster.logs(cluster.run(TINY_JOB | {"tags": ["spy:flood"]})["id"])
    assert MAX_LOG_BYTES_PER_RANK / 2 < len(logs.encode()) <= MAX_LOG_BYTES_PER_RANK
    assert logs.endswith("x\n100%\nthe very end\n")


@pytest.mark.parametrize("victim", ["rank", "supervisor"])
def test_a_killed_process_costs_one_attempt(cluster, worker, victim):
    spec = ENDLESS_JOB | on("ddp", 2) | {"checkpoint_every_seconds": 0.1, "max_attempts": 2}
    job_id = cluster.submit(spec)

    def attempts_with_a_checkpoint():
        return {
            event["attempt"] for event in cluster.events(job_id) if event["type"] == "checkpoint"
        }

    for attempts in ({1}, {1, 2}):
        wait_until(lambda wanted=attempts: attempts_with_a_checkpoint() == wanted, "a checkpoint")
        rank = ranks_of(worker)[1]
        (rank if victim == "rank" else rank.parent()).kill()
    job = cluster.wait(job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "crashed")
    assert [attempt["end_reason"] for attempt in job["attempts"]] == ["crashed", "crashed"]
    assert cluster.logs(job_id).count("from step 0\n") == 2
    assert victim == "supervisor" or job["error"]["rank"] == 1


def test_the_checkpoint_of_a_resume_leaves_the_workers_disk_once_it_is_loaded(cluster, worker):
    job_id = start_training(cluster, ENDLESS_JOB | on("ddp", 2))
    cluster.call("POST", f"/v1/jobs/{job_id}/pause")
    step = cluster.wait(job_id)["checkpoint"]["step"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume")
    wait_until(lambda: cluster.job(job_id)["progress"]["step"] > step, "a further step")
    scratch = worker.settings["data_dir"].glob
    wait_until(lambda: not list(scratch("workers/*/scratch/*/resume-*")), "its removal")
    assert cluster.job(job_id)["status"] == "running"
    assert cluster.logs(job_id).count(f"from step {step}\n") == 2
    cancel(cluster, job_id)


def test_a_dead_fork_server_is_replaced_and_running_jobs_go_on(cluster, worker):
    running = start_training(cluster, ENDLESS_JOB | {"tags": ["spy:dawdle"]})
    (rank,) = ranks_of(worker)
    rank.parent().parent().kill()
    assert cluster.run(TINY_JOB)["attempt"] == 1
    assert cluster.job(running)["attempt"] == 1
    assert is_alive(rank)
    cancel(cluster, running)
    assert not is_alive(rank)


@pytest.fixture
def limit_ranks(worker):
    """Sets a resource limit on the fork server, which its forks inherit."""
    servers = psutil.Process(worker.process.pid).children()
    (server,) = (each for each in servers if each.cmdline()[-1] != "hub")
    before = {}

    def outlast_idle_supervisors():
        wait_until(lambda: len(server.children(True)) >= 2 * len(server.children()), "their end")

    def limit(kind, value):
        outlast_idle_supervisors()
        before.setdefault(kind, server.rlimit(kind))
        server.rlimit(kind, (value, before[kind][1]))

    limit.data_in_use = server.memory_info().data
    yield limit
    for kind, limits in before.items():
        server.rlimit(kind, limits)
    outlast_idle_supervisors()


def test_out_of_memory_halves_the_micro_batches_until_they_fit(cluster, limit_ranks):
    # The first convolution's output alone takes 128 MB for each of these rows.
    dataset = {"name": "fashion_mnist", "image_size": 1024, "limit": 4, "validation": 0}
    spec = {"model": "small_cnn", "dataset": dataset, "batch_size": 4, "epochs": 1}
    limit_ranks(resource.RLIMIT_DATA, limit_ranks.data_in_use + 1300 * 2**20)
    job = cluster.run(spec | {"max_attempts": 1})
    assert job["spec"]["micro_batch_size"] < 4
    assert job["attempts"][0]["end_reason"] == "out_of_memory"
    assert job["warnings"][0]["code"] == "out_of_memory"

    limit_ranks(resource.RLIMIT_DATA, limit_ranks.data_in_use + 250 * 2**20)
    job = cluster.wait(cluster.submit(spec))
    assert (job["error"]["code"], job["spec"]["micro_batch_size"]) == ("out_of_memory", 1)

    job = cluster.wait(
        cluster.submit(TINY_JOB | {"model": {"name": "mlp", "hidden": [65536, 60000]}})
    )
    assert job["error"]["code"] == "out_of_memory"
    assert job["attempt"] <= 1  # Its estimate refuses it, unless the machine is a large one.
    assert "smaller model" in job["error"]["message"]


def test_a_full_disk_on_the_worker_is_named_and_damages_nothing(cluster, limit_ranks):
    spec = TINY_JOB | {"model": {"name": "mlp", "hidden": [1000]}, "seed": 1}
    spec["model"]["batch_norm"] = False
    job = cluster.run(spec | {"epochs": 1})
    weights = cluster.artifact(job["id"], "model.safetensors")
    limit_ranks(resource.RLIMIT_FSIZE, 10_000)
    cluster.call("POST", f"/v1/jobs/{job['id']}/resume", json={"epochs": 3})
    failed = cluster.wait(job["id"])
    assert failed["error"]["code"] == "disk_full"
    assert failed["checkpoint"] == job["checkpoint"]
    assert cluster.artifact(job["id"], "model.safetensors") == weights

    limit_ranks(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
    cluster.call("POST", f"/v1/jobs/{job['id']}/resume")
    assert_matches_plain_loop(cluster, cluster.wait(job["id"]))
