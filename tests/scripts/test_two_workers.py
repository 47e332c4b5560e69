"""A script over two workers, and from one worker to another."""

import re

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
        Path("shard").touch()
        dist.destroy_process_group()
    """
    job = pair.run(script(code) | SPREAD)
    assert losses(job) == {1: 6}
    assert artifacts(pair, job["id"]) == [
        "node1/rank1",
        "node1/rank2",
        "node1/shard",
        "rank0",
        "shard",
    ]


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
    code = "    print('has', os.path.exists('own')); RANK or Path('own').touch()" + RESUMING
    job_id = pair.submit(script(code, args=[4]) | SPREAD)
    until_logged(pair, job_id, "[rank 0] saved 2")
    assert order(pair, "pause", job_id)["status"] == "paused"
    assert order(pair, "resume", job_id)["status"] == "succeeded"
    assert "[rank 2] starting at 2" in pair.logs(job_id)
    assert "[rank 2] has True" in pair.logs(job_id)
    assert artifacts(pair, job_id) == ["own"]


def test_a_trainer_that_is_paused_goes_on_from_its_own_checkpoint_on_another_worker(pair):
    code = """
        import torch
        from transformers import Trainer, TrainerCallback, TrainingArguments
        from transformers.trainer_utils import get_last_checkpoint

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).square().mean()}

        class Wait(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                print("at step", state.global_step)
                if state.global_step == 5 and not last:
                    time.sleep(600)

        last = os.path.isdir("out") and get_last_checkpoint("out") or None
        args = TrainingArguments("out", max_steps=8, save_steps=2, save_total_limit=1,
                                 use_cpu=True, disable_tqdm=True, report_to=[])
        rows = [{"x": torch.ones(2)}] * 64
        Trainer(Model(2, 1), args, train_dataset=rows, callbacks=[Wait()]).train(last)
    """
    job_id = pair.submit(script(code) | {"parallel": {"workers": ["a"]}})
    until_logged(pair, job_id, "at step 5")
    order(pair, "pause", job_id)
    pair.call("POST", f"/v1/jobs/{job_id}/resume", json={"parallel": {"workers": ["b"]}})
    assert pair.wait(job_id)["status"] == "succeeded"
    assert re.findall(r"at step (\d)", pair.logs(job_id)) == list("0123454567")
    assert {name.split("/")[1] for name in artifacts(pair, job_id)} == {"checkpoint-8"}


def test_after_a_killed_worker_another_goes_on_from_the_last_whole_checkpoint(pair):
    mark = "    print(sorted(os.listdir())); Path(os.environ['TRAINPORT_ATTEMPT']).touch()"
    spec = script(mark + RESUMING, args=[6]) | {"max_attempts": 2, "checkpoint_every_seconds": 0.1}
    job_id = pair.submit(spec | {"parallel": {"workers": ["a"]}})

    def stored(step):
        wait_until(lambda: (pair.job(job_id)["checkpoint"] or {}).get("step") == step, "a save")

    stored(1)
    order(pair, "pause", job_id)
    pair.call("POST", "/v1/workers/b/drain")
    pair.call("POST", f"/v1/jobs/{job_id}/resume", json={"parallel": {"workers": ["a", "b"]}})
    stored(2)
    wait_until(lambda: "2" in artifacts(pair, job_id), "a version of the project")
    pair.a.kill()
    pair.call("POST", "/v1/workers/b/undrain")
    job = pair.wait(job_id)
    assert [each["end_reason"] for each in job["attempts"]] == [
        "paused",
        "worker_lost",
        "succeeded",
    ]
    assert job["placement"]["workers"][0]["name"] == "b"
    assert "['1', '2', 'script.py']" in pair.logs(job_id)
    assert losses(job) == {epoch: 1 / epoch for epoch in range(1, 7)}
