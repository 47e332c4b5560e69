import inspect
import os
import re
import signal
import socket

import httpx
import psutil
import pytest

from tests.cli.commands import run, started
from tests.support.cluster import ENDLESS_JOB, is_alive, titles_and_environments, wait_until
from trainport import Client
from trainport.cli import programs
from trainport.settings import ServiceSettings, WorkerSettings


@pytest.fixture
def up(tmp_path):
    """Starts `trainport up` in a folder whose own modules of our names must not be run."""
    (tmp_path / "trainport_worker.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "trainport_service").mkdir()
    (tmp_path / "trainport_service" / "__init__.py").write_text("raise SystemExit('shadowed')")
    flags = ["--port", 0, "--data-dir", "data", "--cpu-devices", 2]
    environment = {"PYTHONPATH": ".:", "TRAINPORT_NAME": "by-variable", "TRAINPORT_PORT": "unused"}
    environment["TRAINPORT_API_KEY"] = "tpk_of_the_user_whose_shell_this_is"
    environment["HF_TOKEN"] = "hf_of_the_operator"
    with started("up", *flags, log=tmp_path / "up.log", env=environment, cwd=tmp_path) as process:
        yield process


def both_children(up):
    def by_name():
        # A child's command line is empty for a moment, as it starts its program.
        found = psutil.Process(up.pid).children()
        children = {"".join(c.cmdline()[-1:]).removeprefix("trainport_"): c for c in found}
        return "worker" in children and children

    return wait_until(by_name, "the worker's process")


def test_each_setting_is_a_flag_and_each_flag_a_setting():
    def flags(command):
        return inspect.signature(command).parameters.keys() - {"context"}

    service, worker = ServiceSettings.model_fields.keys(), WorkerSettings.model_fields.keys()
    assert flags(programs.serve) == service
    assert flags(programs.worker) == worker
    assert flags(programs.up) == (service | worker) - {"url", "api_key"}


def test_a_bad_setting_is_named_before_anything_starts(tmp_path):
    flags = ["--data-dir", tmp_path / "data", "--port", 0, "--gpus", "0 1"]
    result = run("up", *flags, env={"TRAINPORT_CPU_DEVICES": "0"}, expect=2)
    assert re.search(r"--gpus .* such as 0,1", result.stderr)
    assert re.search(r"TRAINPORT_CPU_DEVICES.* '0'", result.stderr)
    assert not (tmp_path / "data").exists()


def test_ups_worker_outlasts_the_first_key_and_checkpoints_at_ctrl_c(up, tmp_path):
    url = re.search(r"API: +(\S+)", up.says("/docs"))[1]
    with Client(url) as client:
        assert [(w.name, len(w.devices)) for w in client.workers()] == [("by-variable", 2)]
        job_id = client.submit(ENDLESS_JOB).id
        wait_until(lambda: client.job(job_id).progress.step, "the first steps")
    key = run("keys", "create", "ivy", "--data-dir", tmp_path / "data").stdout.strip()
    with Client(url, api_key=key) as client:
        assert client.job(job_id).owner == "local"
    assert httpx.get(f"{url}/v1/jobs", trust_env=False).status_code == 401
    shown = titles_and_environments(up.pid)
    assert b"worker" in shown
    assert b"tpk_" not in shown
    assert b"hf_of_the_operator" not in shown
    family = psutil.Process(up.pid).children(recursive=True)

    os.killpg(up.pid, signal.SIGINT)
    assert up.wait() == 0, up.says("")
    assert "tpk_" not in up.says("")
    wait_until(lambda: not any(map(is_alive, family)), "every process to end")

    flags = ["--port", 0, "--data-dir", "data"]
    with started("serve", *flags, log=tmp_path / "serve.log", cwd=tmp_path) as serve:
        url = re.search(r"listening on (\S+)", serve.says("listening on"))[1]
        with Client(url, api_key=key) as client:
            job = client.job(job_id)
        serve.terminate()
        assert serve.wait() == 0
    assert (job.status, job.attempts[-1].end_reason) == ("queued", "worker_stopped")
    assert job.checkpoint.step > 0


def test_killing_up_leaves_no_process(up):
    both_children(up)
    family = psutil.Process(up.pid).children(recursive=True)
    up.kill()
    wait_until(lambda: not any(map(is_alive, family)), "every process to end")


@pytest.mark.parametrize("victim", ["service", "worker"])
def test_up_fails_and_stops_the_other_when_one_dies(up, victim):
    children = both_children(up)
    children[victim].kill()
    assert up.wait() == 1
    up.says(f"The {victim} was killed")
    assert not any(map(is_alive, children.values()))


def test_up_passes_on_why_the_service_cannot_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("up", "--port", port, "--data-dir", tmp_path, expect=2)
    assert str(port) in result.stderr
    assert "Traceback" not in result.stderr
