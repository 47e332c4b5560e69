"""What the service does with workers' problems, and with the jobs that they hand back."""

import subprocess
import sys

from tests.support.cluster import TINY_JOB, clean_environment, on


def fall_ill(worker, *devices):
    """With no device, its disk is full."""
    code = "device_unusable" if devices else "disk_full"
    known = worker.offer.get("problems", [])
    new = [{"code": code, "message": "Scripted.", "device": name} for name in devices or [None]]
    worker.offer["problems"] = known + new
    worker.sync()


def break_under(worker, assignment):
    fall_ill(worker, f"cuda:{assignment.devices[0]}")
    worker.exit(assignment, "machine_fault", "device_unusable")


def end_reasons(job):
    return [attempt["end_reason"] for attempt in job["attempts"]]


def test_a_job_that_kills_every_device_ends_and_can_be_resumed(service):
    worker = service.fake(devices=2, accelerator="cuda")
    job_id = service.submit(TINY_JOB)
    for _ in range(2):
        break_under(worker, worker.take())
    job = service.job(job_id)
    assert (job["status"], job["error"]["code"]) == ("failed", "device_unusable")
    assert "failed under this job 2 times" in job["error"]["message"]
    worker.offer["problems"] = []
    worker.sync()
    service.order("resume", job_id)
    break_under(worker, worker.take())
    assert service.job(job_id)["status"] == "running"


def test_such_a_job_does_not_get_to_kill_all_eight(service):
    worker = service.fake(devices=8, accelerator="cuda")
    job_id = service.submit(TINY_JOB | {"max_attempts": 1})
    for _ in range(3):
        break_under(worker, worker.take())
    assert end_reasons(service.job(job_id)) == ["machine_fault", "machine_fault", "failed"]
    assert service.worker()["free_devices"] == 5


def test_being_declined_costs_nothing_however_often(service):
    worker = service.fake()
    job_id = service.submit(TINY_JOB | {"max_attempts": 1})
    for _ in range(5):
        worker.exit(worker.take(), "declined", "disk_full")
    assert service.job(job_id)["status"] == "running"


def test_all_devices_means_those_that_work_even_after_a_start(service):
    worker = service.fake(devices=4, accelerator="cuda")
    fall_ill(worker, "cuda:1")
    service.submit(TINY_JOB | on("ddp", "all"))
    first = worker.take()
    break_under(worker, first)
    assert (first.devices, worker.take().devices) == ([0, 2, 3], [2, 3])


def test_one_nodes_fault_explains_whatever_the_others_made_of_it(service):
    first, second = service.fake("a", 1), service.fake("b", 1)
    job_id = service.submit(TINY_JOB | on("ddp", 2, nodes=2) | {"max_attempts": 1})
    parts = first.take(), second.take()
    first.exit(parts[0], "failed", "training_error")
    fall_ill(second)
    second.exit(parts[1], "machine_fault", "disk_full")
    job = service.job(job_id)
    assert (job["status"], end_reasons(job)) == ("queued", ["machine_fault"])
    assert "Waiting for b (disk_full) to recover" in job["status_reason"]


def test_a_dry_run_says_when_no_worker_could_start_the_job(service):
    def reason():
        return service.call("POST", "/v1/jobs?dry_run=true", json=TINY_JOB).json()["status_reason"]

    worker = service.fake()
    assert reason() is None
    fall_ill(worker)
    assert "fake (disk_full)" in reason()


def test_the_command_line_shows_each_problem(service):
    fall_ill(service.fake(accelerator="cuda"), "cuda:1")
    command = [sys.executable, "-m", "trainport", "workers", "--url", service.url]
    shown = subprocess.check_output(command, text=True, env=clean_environment())
    assert " 1/2 " in shown
    assert "fake cuda:1 takes no work (device_unusable). Scripted." in shown


def test_a_comparison_takes_a_worker_that_is_sound(service):
    large, small = service.fake("large", 4), service.fake("small", 2)
    fall_ill(large)
    service.call("POST", "/v1/comparisons", json={"job": TINY_JOB})
    assert small.take().nodes[0].name == "small"


def test_colours_are_taken_out_of_a_workers_words(service):
    worker = service.fake()
    job_id = service.submit(TINY_JOB)
    coloured = "\x1b[1;31mno\x1b[0m such repo"
    error = {"code": "invalid_model", "message": coloured, "traceback": coloured}
    worker.exit(worker.take(), "failed", error=error)
    shown = service.job(job_id)["error"]
    assert shown["message"] == shown["traceback"] == "no such repo"
