"""The command of Compose's SeaweedFS container, as a plain process on loopback."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.packaging.test_compose import containers
from tests.service.conftest import Service
from tests.support.cluster import wait_until
from tests.support.seaweed import PORT_OPTIONS, SECRET, find_program, free_ports, remove_sockets


def test_it_does_not_start_without_a_secret():
    container = containers()["seaweedfs"]
    done = subprocess.run(
        container["entrypoint"], env=container["environment"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (2, b"Set S3_SECRET.\n")


def test_it_makes_the_bucket_asks_for_the_key_and_outlasts_the_service(seaweed, tmp_path):
    container = containers(S3_SECRET=SECRET)["seaweedfs"]
    service_port, *numbers = free_ports(1 + len(PORT_OPTIONS))
    ports = dict(zip(PORT_OPTIONS, numbers, strict=True))
    options = " ".join(f"-{name}={port}" for name, port in ports.items())
    *shell, script = container["entrypoint"]
    for old, new in [
        ("-dir=/data", f"-dir={tmp_path} {options}"),
        ("0.0.0.0", "127.0.0.1"),
        (":8333", f":{ports['s3.port']}"),
        (":9333", f":{ports['master.port']}.{ports['master.port.grpc']}"),
    ]:
        assert old in script
        script = script.replace(old, new)
    url = f"http://127.0.0.1:{ports['s3.port']}"
    env = container["environment"] | {
        "PATH": f"{Path(find_program()).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "SERVICE_URL": f"http://127.0.0.1:{service_port}",
    }

    def status(path):
        with suppress(httpx.TransportError):
            return httpx.get(url + path, trust_env=False).status_code

    log = tmp_path / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*shell, script], env=env, cwd=tmp_path, stdout=output, stderr=output, process_group=0
        )
    try:
        wait_until(lambda: status("/healthz") == 200 and "created bucket" in log.read_text(), "it")
        assert status("/trainport") == 403
        variables = seaweed.env(url) | {"AWS_ACCESS_KEY_ID": "trainport"}
        with Service(
            tmp_path, env=variables, storage="s3://trainport", port=service_port
        ) as service:
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1.5)
            assert service.upload(b"late", to="/v1/files").status_code == 201
        wait_until(lambda: status("/healthz") is None, "its end")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        remove_sockets(numbers)
