"""A script over two workers, and from one worker to another."""

import pytest

from tests.scripts.jobs import RESUMING, artifacts, losses, order, script, until_logged
from tests.support.cluster import Cluster, on, wait_until

SPREAD = on("ddp", 3, nodes=2)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair"), lease_seconds=5, allow_code=True) as cluster:
        cluster.a = cluster.add_worker("a", cpu_devices=1, allow_code=True, wait=False)
        cluster.add_worker("b", cpu_devices=2, allow_code=True, advertise_host="127.0.0.2")
        cluster.a.wait_for_output("is online")
        yield cluster


def test_torchrun_joins_the_ranks_of_two_unequal_workers(pair):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(RANK + 1.0)
        dist.all_reduce(total)
        print("Epoch 1, Loss:", total)
        (OUT / f"rank{RANK}").touch()
        dist.destroy_process_group()
    """
    job = pair.run(script(code) | SPREAD)
    assert losses(job) == {1: 6}
    assert artifacts(pair, job["id"]) == ["node1/rank1", "node1/rank2", "rank0"]


def test_a_failure_on_the_second_worker_ends_the_first_and_keeps_its_outputs(pair, tmp_path):
    code = """
        if RANK == 0:
            (OUT / "so-far").touch()
            Path(sys.argv[1]).touch()
        while RANK != 2 or not Path(sys.argv[1]).exists():
            time.sleep(0.05)
        raise KeyError("far away")
    """
    job = pair.wait(pair.submit(script(code, args=[str(tmp_path / "go")]) | SPREAD))
    assert (job["error"]["code"], job["error"]["rank"]) == ("user_code", 2)
    assert artifacts(pair, job["id"]) == ["so-far"]


def test_after_a_pause_every_worker_gets_the_checkpoint(pair):
    job_id = pair.submit(script(RESUMING, args=[4]) | SPREAD)
    until_logged(pair, job_id, "[rank 0] saved 2")
    assert order(pair, "pause", job_id)["status"] == "paused"
    assert order(pair, "resume", job_id)["status"] == "succeeded"
    assert "[rank 2] starting at 2" in pair.logs(job_id)


def test_after_a_killed_worker_another_goes_on_from_the_last_whole_checkpoint(pair):
    spec = script(RESUMING, args=[6]) | {"max_attempts": 2, "checkpoint_every_seconds": 0.1}
    job_id = pair.submit(spec | {"parallel": {"workers": ["a"]}})

    def stored(step):
        wait_until(lambda: (pair.job(job_id)["checkpoint"] or {}).get("step") == step, "a save")

    stored(1)
    order(pair, "pause", job_id)
    pair.call("POST", "/v1/workers/b/drain")
    pair.call("POST", f"/v1/jobs/{job_id}/resume", json={"parallel": {"workers": ["a", "b"]}})
    stored(2)
    pair.a.kill()
    pair.call("POST", "/v1/workers/b/undrain")
    job = pair.wait(job_id)
    assert [each["end_reason"] for each in job["attempts"]] == [
        "paused",
        "worker_lost",
        "succeeded",
    ]
    assert job["placement"]["workers"][0]["name"] == "b"
    assert losses(job) == {epoch: 1 / epoch for epoch in range(1, 7)}
