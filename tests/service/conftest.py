from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster
from tests.support.fake_worker import FakeWorker


class Service(Cluster):
    """A real service whose workers are scripted."""

    def __init__(self, folder, **settings):
        self.fakes = []
        super().__init__(folder, **settings)

    def __exit__(self, *failure):
        for fake in self.fakes:
            fake.http.close()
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
        return [path for path in (self.data_dir / "files").rglob("*") if path.is_file()]

    def clear(self):
        """Take every worker offline and delete every job."""
        for fake in self.fakes:
            fake.call_sync(leaving=True, running=[])
            fake.http.close()
        self.fakes.clear()
        for job in self.get("/v1/jobs", limit=1000)["data"]:
            self.order("cancel", job["id"])
            self.call("DELETE", f"/v1/jobs/{job['id']}")


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), lease_seconds=600) as running:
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
