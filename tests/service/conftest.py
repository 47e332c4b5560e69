import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.service import bench
from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import FakeWorker
from tests.support.postgres import Postgres, find_programs

SQLITE_ONLY = ("test_scale.py", "test_a_second_service_on_one", "test_a_full_disk_gives_507")


class Service(Cluster):
    """A real service whose workers are scripted."""

    def __init__(self, folder, **settings):
        self.fakes = []
        if "database_url" not in settings and (url := bench.database_url_for(folder)):
            settings["database_url"] = url
        super().__init__(folder, **settings)

    def __exit__(self, *failure):
        for fake in self.fakes:
            fake.close()
        super().__exit__(*failure)

    def fake(self, *args, online=True, **options):
        worker = FakeWorker(self.url, *args, **options)
        self.fakes.append(worker)
        if online:
            worker.sync()
        return worker

    def order(self, verb, job_id, **body):
        return self.call("POST", f"/v1/jobs/{job_id}/{verb}", json=body or None).json()

    def get(self, path, **params):
        return self.call("GET", path, params=params).json()

    def worker(self, name="fake"):
        return next(w for w in self.get("/v1/workers")["data"] if w["name"] == name)

    def files(self):
        return list((self.data_dir / "files").glob("*/*"))

    def upload(self, content, filename="data", to="/v1/datasets", params=None, **fields):
        return self.http.post(to, params=params, files={"file": (filename, content)}, data=fields)

    def dataset(self, content, **fields):
        reply = self.upload(content, **fields)
        assert reply.status_code == 201, reply.text
        return reply.json()["id"]

    def trained(self, worker, metadata, spec=TINY_JOB, by=None):
        """The id of a job that has ended with this `model.json`."""
        job_id = (by or self.http).post("/v1/jobs", json=spec).raise_for_status().json()["id"]
        assignment = worker.take()
        worker.put_artifact(assignment, "model.safetensors")
        worker.put_artifact(assignment, "model.json", json.dumps(metadata).encode())
        worker.exit(assignment)
        return job_id

    def clear(self):
        """Take every worker offline and delete all that tests make."""
        for endpoint in self.get("/v1/endpoints")["data"]:
            self.call("DELETE", f"/v1/endpoints/{endpoint['name']}")
        for fake in self.fakes:
            fake.call_sync(leaving=True, running=[])
            fake.close()
        self.fakes.clear()
        for worker in self.get("/v1/workers")["data"]:
            self.http.delete(f"/v1/workers/{worker['id']}")
        for path in ("/v1/comparisons", "/v1/sweeps"):
            for group in self.get(path)["data"]:
                self.call("POST", f"{path}/{group['id']}/cancel")
        for job in self.get("/v1/jobs", limit=1000)["data"]:
            self.order("cancel", job["id"])
            self.call("DELETE", f"/v1/jobs/{job['id']}")
        for path in ("/v1/comparisons", "/v1/sweeps", "/v1/datasets", "/v1/files"):
            for upload in self.get(path)["data"]:
                self.call("DELETE", f"{path}/{upload['id']}")


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed.")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def on_postgres(postgres):
    """Gives each `Bench` and `Service` that a module makes a PostgreSQL database."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench, "database_url_for", postgres.url_for)
        yield


@pytest.fixture(scope="session", autouse=True)
def _all_on_postgres_if_asked(request):
    """`TEST_ON_POSTGRES=1 pytest tests/service` runs the tests here on PostgreSQL."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TEST_ON_POSTGRES"):
            patch.setattr(bench, "database_url_for", request.getfixturevalue("postgres").url_for)
        yield


def pytest_runtest_setup(item):
    if os.environ.get("TEST_ON_POSTGRES") and any(name in item.nodeid for name in SQLITE_ONLY):
        pytest.skip("It is written for SQLite.")


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    with Service(tmp_path_factory.mktemp("service"), lease_seconds=600, data_root=root) as running:
        running.root = root
        yield running


@pytest.fixture
def service(shared_service):
    """A service with no job and no worker online. No test may make it log a fault."""
    logged_before = len(shared_service.service.output())
    yield shared_service
    shared_service.clear()
    assert shared_service.files() == []
    assert "Traceback" not in shared_service.service.output()[logged_before:]


@pytest.fixture
def own_service(tmp_path):
    """Starts a service for one test alone, with the settings given."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Service(tmp_path, **settings))


@pytest.fixture
def refused():
    """Checks that a reply is a whole problem with this status and code, and returns it."""

    def check(reply, status, code):
        assert reply.status_code == status, reply.text
        assert reply.headers["content-type"] == "application/problem+json"
        problem = reply.json()
        assert (problem["status"], problem["code"]) == (status, code)
        assert problem["title"]
        assert problem["detail"]
        return problem

    return check


@pytest.fixture
def meanwhile():
    """Makes a call in the background, and returns its future."""
    pool = ThreadPoolExecutor(80)
    yield pool.submit
    pool.shutdown(wait=False)
