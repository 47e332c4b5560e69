"""The Compose file, without a Docker engine: its commands run as plain processes."""

import os
import re
import shutil
import subprocess
import tomllib
from contextlib import ExitStack

import pytest
import yaml

from tests.cli.commands import BIN, ROOT, started
from tests.client.stand_ins import unused_port
from tests.support.cluster import TINY_JOB, clean_environment
from trainport import Client

COMPOSE = ROOT / "docker-compose.yml"


def containers(port):
    text = re.sub(r"\$\{TRAINPORT_PORT:-\d+\}", str(port), COMPOSE.read_text())
    return yaml.safe_load(text)["services"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_accepts_the_file():
    command = ["docker-compose", "-f", COMPOSE, "--profile", "gpu", "config"]
    services = yaml.safe_load(subprocess.check_output(command))["services"]
    assert services.keys() == {"service", "worker", "gpu-worker"}


def test_nothing_is_open_beyond_the_hosts_loopback():
    services = containers(8000)
    assert services["service"]["environment"]["TRAINPORT_HOST"] == "127.0.0.1"
    for container in services.values():
        assert container["network_mode"] == "host"
        assert "ports" not in container


def test_the_image_is_built_from_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed += ["pyproject.toml", project["project"]["readme"]]
    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


def test_the_containers_commands_become_healthy_train_a_job_and_stop(tmp_path):
    services = containers(unused_port())

    def environment(name):
        """The container's own, with a scratch folder in place of its volume."""
        variables = {key: str(value) for key, value in services[name]["environment"].items()}
        assert services[name]["volumes"] == [f"{name}-data:{variables['TRAINPORT_DATA_DIR']}"]
        return variables | {
            "TRAINPORT_DATA_DIR": str(tmp_path / name),
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

    def is_healthy(name):
        _, *command = services[name]["healthcheck"]["test"]
        variables = clean_environment() | environment(name)
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    with ExitStack() as stack:
        processes = []
        for name, ready in {"service": "listening on", "worker": "is online"}.items():
            assert not is_healthy(name)
            program, *arguments = services[name]["command"]
            assert program == "trainport"
            starting = started(*arguments, log=tmp_path / f"{name}.log", env=environment(name))
            processes.append(stack.enter_context(starting))
            processes[-1].says(ready)
            assert is_healthy(name)

        with Client(environment("worker")["TRAINPORT_URL"]) as client:
            job = client.submit(TINY_JOB | {"parallel": "ddp"})
            assert client.wait(job.id).status == "succeeded"

        for process in reversed(processes):
            process.terminate()
            assert process.wait() == 0
