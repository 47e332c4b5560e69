"""The Compose file, without a Docker engine: its commands run as plain processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml
from sqlalchemy import make_url

from tests.cli.commands import BIN, ROOT
from tests.client.stand_ins import unused_port
from tests.service.conftest import postgres  # noqa: F401
from tests.support.cluster import TINY_JOB, Cluster, Program, clean_environment
from tests.support.postgres import find_programs
from trainport import Client

COMPOSE = ROOT / "docker-compose.yml"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
# In place of the one in PostgreSQL's image, which becomes the server.
ENTRYPOINT = """
import signal
signal.signal(signal.SIGINT, lambda *_: print("stopped"))
print("serving", flush=True)
signal.pause()
"""


def containers(**variables):
    """The file's services, with its `${NAME:-default}` and `$$` replaced as Compose does."""

    def replace(match):
        return variables.get(match[1], match[2]) if match[1] else "$"

    text = re.sub(r"\$\$|\$\{(\w+):-(.*?)\}", replace, COMPOSE.read_text())
    return yaml.safe_load(text)["services"]


class Container(Program):
    def __init__(self, command, log, environment):
        self._command = command
        super().__init__("container", log, {}, environment)

    def command(self):
        # A run in the background ignores SIGINT, and a shell cannot trap what it starts ignoring.
        return ["env", "--default-signal=INT", *self._command]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_accepts_the_file():
    command = [
        "docker-compose",
        "-f",
        COMPOSE,
        "--profile",
        "gpu",
        "--profile",
        "postgres",
        "--profile",
        "s3",
        "config",
    ]
    services = yaml.safe_load(subprocess.check_output(command))["services"]
    assert services.keys() == {"service", "worker", "gpu-worker", "postgres", "seaweedfs"}


def test_only_the_service_is_published_and_only_on_the_hosts_loopback():
    services = containers()
    assert {name: c["ports"] for name, c in services.items() if "ports" in c} == {
        "service": ["127.0.0.1:8000:8000"]
    }
    assert services["worker"]["environment"]["TRAINPORT_URL"] == "http://service:8000"
    assert not any("network_mode" in container for container in services.values())
    assert [name for name, c in services.items() if "database" in c.get("networks", [])] == [
        "service",
        "postgres",
    ]


def test_every_container_has_a_health_check():
    assert [name for name, c in containers().items() if "healthcheck" not in c] == []


def test_no_secret_has_a_default():
    secrets = [
        value
        for container in containers().values()
        for name, value in container["environment"].items()
        if re.search("PASSWORD|SECRET|API_KEY|TOKEN|DATABASE_URL|AUTH_METHOD", name)
    ]
    assert set(secrets) == {""}


def test_the_image_is_built_from_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed += ["pyproject.toml", project["project"]["readme"]]
    let_in = set((ROOT / ".dockerignore").read_text().split())
    assert {f"!{Path(name).parts[0]}" for name in needed} <= let_in


def test_the_image_installs_every_extra_that_users_have():
    extras = re.search(r'^ARG EXTRAS="(.*)"', DOCKERFILE, re.MULTILINE)[1]
    listing = re.search(r"^RUN (python -c .*) > requirements.txt", DOCKERFILE, re.MULTILINE)[1]
    variables = {"EXTRAS": extras, "PATH": str(BIN)}
    listed = subprocess.check_output(listing, shell=True, cwd=ROOT, env=variables, text=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = set(project["dependencies"])
    for extra in project["optional-dependencies"].keys() - {"bench", "dev"}:
        wanted |= set(project["optional-dependencies"][extra])
    assert set(listed.splitlines()) == {each for each in wanted if not each.startswith("trainport")}


def test_the_image_keeps_downloaded_weights_in_its_volume():
    lines = re.findall(r"^ENV (.*)", DOCKERFILE, re.MULTILINE)
    variables = dict(setting.split("=") for line in lines for setting in line.split())
    ask = "from huggingface_hub.constants import HF_HOME; print(HF_HOME)"
    folder = subprocess.check_output([sys.executable, "-c", ask], env=variables, text=True)
    volume = re.search(r"^VOLUME (.*)", DOCKERFILE, re.MULTILINE)[1]
    assert Path(folder).is_relative_to(volume)


def test_the_hubs_token_reaches_the_workers_alone():
    given = containers(HF_TOKEN="hf_secret")
    holders = [name for name, c in given.items() if c["environment"].get("HF_TOKEN") == "hf_secret"]
    assert holders == ["worker", "gpu-worker"]


def test_workers_stop_before_the_service_and_postgres_may_wait_for_both():
    services = containers()

    def grace_seconds(name):
        period = services[name]["stop_grace_period"]
        return int(period[:-1]) * {"s": 1, "m": 60}[period[-1]]

    for worker in ("worker", "gpu-worker"):
        assert "service" in services[worker]["depends_on"]
        assert grace_seconds("postgres") > grace_seconds(worker) + grace_seconds("service")


def test_postgres_is_told_to_stop_only_once_the_service_has_gone(postgres, tmp_path):  # noqa: F811
    entrypoint = tmp_path / "docker-entrypoint.sh"
    entrypoint.write_text(f"#!{sys.executable}\n{ENTRYPOINT}")
    entrypoint.chmod(0o755)
    url = postgres.url_for(tmp_path)
    place = make_url(url)
    variables = {
        "PATH": os.pathsep.join([str(tmp_path), str(find_programs()), os.environ["PATH"]]),
        "POSTGRES_USER": place.username,
        "PGPASSWORD": place.password or "",
        "PGHOST": place.host,
        "PGPORT": str(place.port),
        "PGDATABASE": place.database,
    }
    container = Container(containers()["postgres"]["command"], tmp_path / "log", variables)
    try:
        with Cluster(tmp_path, database_url=url) as service:
            container.wait_for_output("serving")
            container.process.send_signal(signal.SIGINT)
            container.wait_for_output(r"(Waiting for the service.*\n){2}")
            service.submit(TINY_JOB)
            assert "stopped" not in container.output()
        assert container.process.wait(30) == 0
        assert "stopped" in container.output()
    finally:
        container.stop()


def test_the_containers_commands_make_keys_once_train_a_job_and_stop(tmp_path):
    services, port = containers(), unused_port()
    url = f"http://127.0.0.1:{port}"
    (tmp_path / "keys").mkdir()

    def environment(name):
        """The container's own, with scratch folders as volumes and loopback as the network."""
        variables = {key: str(value) for key, value in services[name]["environment"].items()}
        mounted = [volume.split(":")[1] for volume in services[name]["volumes"]]
        assert mounted == [
            variables["TRAINPORT_DATA_DIR"],
            str(Path(variables["WORKER_KEY"]).parent),
        ]
        return variables | {
            "TRAINPORT_DATA_DIR": str(tmp_path / name),
            "WORKER_KEY": str(tmp_path / "keys" / "worker.key"),
            "TRAINPORT_URL": url,
            "TRAINPORT_PORT": str(port),
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

    def start(name, ready):
        command, log = services[name]["command"], tmp_path / f"{name}.log"
        container = Container(command, log, environment(name))
        stack.callback(container.kill)
        container.wait_for_output(ready)
        return container

    def is_healthy(name):
        _, *command = services[name]["healthcheck"]["test"]
        variables = clean_environment() | environment(name)
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    with ExitStack() as stack:
        service = start("service", "listening on http://0.0.0.0")
        assert is_healthy("service")
        assert not is_healthy("worker")
        worker = start("worker", "is online")
        assert is_healthy("worker")
        (heartbeat,) = (tmp_path / "worker").glob("workers/*/heartbeat")
        os.utime(heartbeat, (0, 0))
        key_file = tmp_path / "service" / "admin.key"
        assert key_file.stat().st_mode & 0o077 == 0
        key = key_file.read_text().strip()
        assert httpx.get(f"{url}/v1/jobs", trust_env=False).status_code == 401
        with Client(url, api_key=key) as client:
            job = client.submit(TINY_JOB | {"parallel": "ddp"})
            assert client.wait(job.id).status == "succeeded"
        assert is_healthy("worker")
        assert (worker.stop(), service.stop()) == (0, 0)
        assert "tpk_" not in service.output() + worker.output()
        assert not is_healthy("service")
        os.utime(heartbeat, (0, 0))
        assert not is_healthy("worker")

        start("service", "listening on")
        assert key_file.read_text().strip() == key


def test_a_postgres_password_without_a_database_url_does_not_fall_back_on_sqlite():
    service = containers(POSTGRES_PASSWORD="chosen")["service"]
    variables = {key: str(value) for key, value in service["environment"].items()}
    result = subprocess.run(service["command"], env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert "TRAINPORT_DATABASE_URL" in result.stderr
