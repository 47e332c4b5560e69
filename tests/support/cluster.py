"""Real service and worker processes on loopback, for tests and benchmarks."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from sqlmodel import Session

from tests.support.workers import WORKER_ENV, write_fashion_mnist
from trainport.keys import Grant, digest, new_secret
from trainport.settings import ServiceSettings
from trainport_service import keys as key_records
from trainport_service.database.opening import visit_database

TINY_JOB = {
    "model": "linear",
    "dataset": {"name": "synthetic", "samples": 100, "features": 10},
    "epochs": 3,
    "batch_size": 100,
    "optimizer": {"name": "sgd", "lr": 0.01},
}
ENDLESS_JOB = TINY_JOB | {
    "dataset": {"name": "synthetic", "samples": 20_000},
    "batch_size": 10,
    "epochs": 100_000,
}


def wait_until(condition, what, timeout=60):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


def clean_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith("TRAINPORT_")}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Program:
    """`python -m trainport_service` or `python -m trainport_worker`, with its output in a file."""

    def __init__(self, module, log, settings, env=None, prefix=()):
        self.module, self.log, self.settings, self.prefix = module, Path(log), settings, prefix
        self.env = env or {}
        self.start()

    def command(self):
        return [*self.prefix, sys.executable, "-P", "-m", f"trainport_{self.module}"]

    def start(self):
        variables = {f"TRAINPORT_{key.upper()}": str(value) for key, value in self.settings.items()}
        with self.log.open("ab") as output:
            self._log_start = output.tell()
            self.process = subprocess.Popen(
                self.command(),
                env=clean_environment() | variables | self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def output(self):
        """What it has written since it last started."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for_output(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not exited, f"{self.module} exited:\n{self.output()}"
            return match

        return wait_until(found, f"{pattern!r} from the {self.module}", timeout=120)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()


class Cluster:
    """A service on a free port, to which workers can be added.

    With `keys=True` it is closed: `http` calls with `admin_key`, and each worker gets a key.
    """

    def __init__(self, folder, env=None, prefix=(), keys=False, **settings):
        self.folder = Path(folder)
        self.workers = []
        self.data_dir = self.folder / "service"
        settings = {"data_dir": self.data_dir, "port": 0} | settings
        self._settings = settings
        self.admin_key = self.new_key("admin", "admin", allow_code=True) if keys else None
        self.service = Program("service", self.folder / "service.log", settings, env, prefix)
        listening = self.service.wait_for_output(r"listening on (http://\S+:(\d+))")
        self.url, settings["port"] = listening.groups()
        self.http = self.client(self.admin_key)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        for program in (*self.workers, self.service):
            program.stop()

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else None
        return httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False)

    def new_key(self, owner, role="user", **rights):
        """What `trainport keys create` does, without the two seconds that it takes to start."""
        secret = new_secret()
        with self._session() as session:
            key_records.create(session, Grant(owner=owner, role=role, **rights), digest(secret))
        return secret

    def revoke(self, key):
        with self._session() as session:
            assert key_records.revoke(session, sha256=digest(key))

    @contextmanager
    def _session(self):
        place = {name: self._settings.get(name) for name in ("data_dir", "database_url")}
        with (
            visit_database(ServiceSettings(**place)) as database,
            Session(database.writer) as session,
            session.begin(),
        ):
            yield session

    def start_service(self):
        """Start the service again, on the same port and data."""
        self.service.start()
        self.service.wait_for_output("listening on")

    def add_worker(self, name="worker", *, env=None, prefix=(), wait=True, **settings):
        defaults = {
            "url": self.url,
            "name": name,
            "data_dir": self.folder / name,
            "datasets_dir": write_fashion_mnist(self.folder / name / "datasets"),
        }
        hubs = {"HF_HUB_CACHE": self.folder / name / "hub", "TORCH_HOME": self.folder / name}
        env = WORKER_ENV | hubs | (env or {})
        if self.admin_key and "api_key" not in settings:
            defaults["api_key"] = self.new_key("workers", "worker")
        if "gpus" not in settings:
            defaults["cpu_devices"] = 3
        worker = Program("worker", self.folder / f"{name}.log", defaults | settings, env, prefix)
        self.workers.append(worker)
        if wait:
            worker.wait_for_output("is online")
        return worker

    def call(self, method, path, **options):
        reply = self.http.request(method, path, **options)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply

    def submit(self, spec):
        return self.call("POST", "/v1/jobs", json=spec).json()["id"]

    def job(self, job_id):
        return self.call("GET", f"/v1/jobs/{job_id}").json()

    def wait(self, job_id, timeout=150):
        """The job, once it has ended or paused."""

        def at_rest():
            job = self.call("GET", f"/v1/jobs/{job_id}", params={"wait": 10}).json()
            return job["status"] not in ("queued", "running") and job

        return wait_until(at_rest, f"the end of {job_id}", timeout)

    def run(self, spec, timeout=150):
        """Submit a job that must succeed."""
        job = self.wait(self.submit(spec), timeout)
        assert job["status"] == "succeeded", job["error"]
        return job

    def metrics(self, job_id):
        return self._all(f"/v1/jobs/{job_id}/metrics", "epoch")

    def events(self, job_id):
        return self._all(f"/v1/jobs/{job_id}/events", "id")

    def logs(self, job_id):
        return self.call("GET", f"/v1/jobs/{job_id}/logs").text

    def artifact(self, job_id, name):
        return self.call("GET", f"/v1/jobs/{job_id}/artifacts/{name}").content

    def _all(self, path, key):
        items, params = [], {"limit": 1000}
        while True:
            page = self.call("GET", path, params=params).json()
            items += page["data"]
            if not page["has_more"]:
                return items
            params["after"] = items[-1][key]


def on(strategy, devices, **options):
    return {"parallel": {"strategy": strategy, "devices": devices, **options}}


def warnings_of(job):
    """Their codes, without the advice that a job gets only if the machine makes it take long."""
    codes = [warning["code"] for warning in job["warnings"]]
    return [code for code in codes if code not in ("exchange_bound", "idle_devices")]


def ranks_of(worker):
    """Its rank processes, in order."""
    return _launched(worker, warm=False)


def warm_processes_of(worker):
    return _launched(worker, warm=True)


def _launched(worker, *, warm):
    """They lie under a fork server and a supervisor."""
    with suppress(psutil.NoSuchProcess):
        servers = psutil.Process(worker.process.pid).children()
        supervisors = [supervisor for server in servers for supervisor in server.children()]
        launched = [process for supervisor in supervisors for process in supervisor.children()]
        return [process for process in launched if ("/warm-" in process.cwd()) == warm]
    return []


def titles_and_environments(pid):
    """What /proc shows of a process and its descendants."""
    process, shown = psutil.Process(pid), b""
    for member in [process, *process.children(recursive=True)]:
        for name in ("cmdline", "environ"):
            with suppress(OSError):
                shown += Path(f"/proc/{member.pid}/{name}").read_bytes()
    return shown
