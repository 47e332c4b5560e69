"""A full disk or a failing GPU costs the jobs nothing, and the worker comes back by itself."""

import pytest

from tests.scripts.jobs import script
from tests.support import fake_gpus
from tests.support.cluster import TINY_JOB, Cluster, wait_until
from tests.support.small_disk import require, small_disk

JOB = TINY_JOB | {"epochs": 1, "max_attempts": 1}
ON_SICK = {"parallel": {"workers": ["sick"]}}
DISK_MEGABYTES = 8


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`sick` starts with a full disk and one of its three GPUs lost. `sound` has two."""
    folder = tmp_path_factory.mktemp("sick")
    with (
        small_disk(folder / "disk", DISK_MEGABYTES) as disk,
        Cluster(folder, allow_code=True) as lab,
    ):
        lab.disk, lab.gpus = disk, fake_gpus.FakeGpus(folder / "sick-gpus", 3)
        lab.gpus.set(fake_gpus.LOST, 1)
        if disk:
            disk.fill()
        common = {"allow_code": True, "wait": False}
        lab.add_worker("sick", data_dir=folder / "disk", **common, **lab.gpus.options())
        lab.add_worker("sound", **common, **fake_gpus.FakeGpus(folder / "sound-gpus", 2).options())
        for worker in lab.workers:
            worker.wait_for_output("is online")
        lab.problems_at_start = problems(lab)
        yield lab


@pytest.fixture(autouse=True)
def _recovered(lab):
    if lab.disk:
        lab.disk.free()
    lab.gpus.set(fake_gpus.SOUND, 0, 1, 2)
    wait_until(lambda: not problems(lab), "the worker's recovery")


def sick(lab):
    return lab.call("GET", "/v1/workers").json()["data"][0]


def problems(lab):
    return [(problem["code"], problem["device"]) for problem in sick(lab)["problems"]]


def history(job):
    return [
        (each["placement"]["workers"][0]["name"], each["end_reason"]) for each in job["attempts"]
    ]


def run_twenty(lab):
    """`sound` is held back until `sick` has had its chance to fail some."""
    lab.call("POST", "/v1/workers/sound/drain")
    job_ids = [lab.submit(JOB) for _ in range(20)]
    wait_until(lambda: not sick(lab)["free_devices"] and problems(lab), "the withdrawal")
    lab.call("POST", "/v1/workers/sound/undrain")
    jobs = [lab.wait(job_id) for job_id in job_ids]
    assert [job["status"] for job in jobs] == ["succeeded"] * 20
    assert {history(job)[-1][0] for job in jobs} == {"sound"}
    return jobs


def test_a_worker_starts_with_a_full_disk_and_a_gpu_that_nvml_cannot_read(lab):
    full = [("disk_full", None)] if lab.disk else []
    assert lab.problems_at_start == [*full, ("device_unusable", "cuda:1")]
    assert [device["name"] for device in sick(lab)["devices"]] == ["imaginary"] * 3


def test_twenty_jobs_succeed_beside_a_full_disk_and_its_worker_returns(lab):
    require(lab.disk).fill()
    run_twenty(lab)
    assert problems(lab) == [("disk_full", None)]
    metrics = lab.call("GET", "/metrics").text
    assert 'trainport_worker_problems{code="disk_full"} 1.0' in metrics
    assert 'trainport_devices{accelerator="cuda",state="unavailable"} 3.0' in metrics
    waiting = lab.submit(JOB | ON_SICK)
    assert "sick (disk_full) to recover" in lab.job(waiting)["status_reason"]
    lab.disk.free()
    assert history(lab.wait(waiting)) == [("sick", "succeeded")]


def test_twenty_jobs_succeed_beside_failing_gpus_and_they_return(lab):
    lab.gpus.set(fake_gpus.BROKEN, 0)
    lab.gpus.set(fake_gpus.LOST, 1)
    lab.gpus.set(fake_gpus.FILLED, 2)
    on_sick = [attempt for job in run_twenty(lab) for attempt in job["attempts"][:-1]]
    # A job that arrives just as its GPU is withdrawn is declined.
    faults = [attempt for attempt in on_sick if attempt["end_reason"] != "declined"]
    assert {(each["end_reason"], each["error"]["code"]) for each in faults} == {
        ("machine_fault", "device_unusable")
    }
    assert problems(lab) == [("device_unusable", f"cuda:{index}") for index in range(3)]
    waiting = lab.submit(JOB | {"parallel": {"workers": ["sick"], "device_ids": [2]}})
    lab.gpus.set(fake_gpus.SOUND, 2)
    assert history(lab.wait(waiting)) == [("sick", "succeeded")]


def test_memory_that_another_program_holds_does_not_shrink_the_micro_batches(lab):
    lab.gpus.set(fake_gpus.CROWDED, 0)
    job = lab.run(JOB | ON_SICK)
    assert history(job) == [("sick", "declined"), ("sick", "succeeded")]
    assert (job["spec"]["micro_batch_size"], job["warnings"]) == (JOB["batch_size"], [])
    assert "Other programs hold" in sick(lab)["problems"][0]["message"]


def test_a_gpu_that_passes_the_probe_and_fails_under_a_job_rests(lab):
    lab.gpus.set(fake_gpus.FLAKY, 0)
    job = lab.run(JOB | ON_SICK)
    assert history(job) == [("sick", "machine_fault"), ("sick", "succeeded")]
    assert job["placement"]["workers"][0]["devices"] == ["cuda:1"]


def test_a_job_waits_while_other_programs_crowd_every_gpu(lab):
    lab.gpus.set(fake_gpus.CROWDED, 0, 1, 2)
    job_id = lab.submit(JOB | ON_SICK)
    wait_until(lambda: len(problems(lab)) == 3, "the withdrawal of all three")
    lab.gpus.set(fake_gpus.SOUND, 2)
    assert lab.wait(job_id)["status"] == "succeeded"


def test_a_disk_that_is_nearly_full_withdraws_and_its_jobs_wait(lab):
    filler = require(lab.disk).folder / "nearly"
    filler.write_bytes(bytes((DISK_MEGABYTES - 3) * 2**20))
    job_id = lab.submit(
        JOB | ON_SICK | {"model": {"name": "mlp", "hidden": [1000, 500]}, "optimizer": "sgd"}
    )
    wait_until(lambda: "disk_full" in (lab.job(job_id)["status_reason"] or ""), "the withdrawal")
    assert problems(lab) == [("disk_full", None)]
    filler.unlink()
    assert history(lab.wait(job_id)) == [("sick", "machine_fault"), ("sick", "succeeded")]


def test_results_that_do_not_fit_one_disk_go_to_another_worker(lab):
    require(lab.disk)
    lab.call("POST", "/v1/workers/sound/drain")
    job_id = lab.submit(JOB | {"model": {"name": "mlp", "hidden": [1500, 1500]}})
    lab.call("POST", "/v1/workers/sound/undrain")
    assert history(lab.wait(job_id)) == [("sick", "out_of_disk"), ("sound", "succeeded")]
    assert problems(lab) == []


def test_a_script_that_fills_the_disk_itself_ends_and_the_worker_stays(lab):
    require(lab.disk)
    code = f"""
        try:
            open("huge", "wb").write(bytes({DISK_MEGABYTES} * 2**20 + 1))
        except OSError:
            sys.exit("could not save")
    """
    job = lab.wait(lab.submit(script(code) | ON_SICK))
    assert history(job) == [("sick", "out_of_disk"), ("sick", "failed")]
    assert job["error"]["code"] == "disk_full"
    assert "more room than the workers have" in job["error"]["message"]
    wait_until(lambda: not problems(lab), "the worker's recovery")
