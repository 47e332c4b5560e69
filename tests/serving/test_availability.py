"""Real workers behind nginx: no switch, restart or death loses a request."""

import re
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import TINY_JOB, Cluster, wait_until
from tests.support.nginx import nginx_before
from tests.support.uploads import predict

PATH = "/v1/endpoints/steady"
ROWS = [[0.5] * 10]
PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Two workers, whose leases outlast the tests. With two jobs, and what each of them answers.

    One is behind the documented nginx, and one behind an nginx that buffers, as by default.
    """
    folder = tmp_path_factory.mktemp("serving")
    pattern = r"^ +((?:proxy_(?!pass|set)|client_)\w+ [^;]+;)"
    documented = " ".join(re.findall(pattern, PAGE.read_text(), re.MULTILINE))
    with (
        Cluster(folder, lease_seconds=600) as cluster,
        nginx_before(cluster.url, folder, documented) as passing,
        nginx_before(cluster.url, tmp_path_factory.mktemp("nginx")) as buffering,
    ):
        urls = {"a": buffering, "b": passing}
        for worker in [cluster.add_worker(name, url=urls[name], wait=False) for name in urls]:
            worker.wait_for_output("is online")
        jobs = [cluster.run(TINY_JOB | {"seed": seed}) for seed in (1, 2)]
        cluster.answers = {job["id"]: predict(cluster, job, ROWS) for job in jobs}
        yield cluster
        for worker in cluster.workers:
            worker.stop()
    assert "Traceback" not in "".join(path.read_text() for path in folder.glob("*.log"))


@contextmanager
def steady_requests(cluster):
    """Gives a function that waits for some more replies. At the end, all must have been right."""
    replies, is_over = [], threading.Event()

    def ask():
        with cluster.client(None) as http:
            while not is_over.is_set():
                try:
                    replies.append(http.post(f"{PATH}/predict", json={"inputs": ROWS}))
                except httpx.HTTPError as error:
                    replies.append(error)

    def latest():
        count = len(replies) + 20
        wait_until(lambda: len(replies) > count, "more replies")
        return replies[-1].json()

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield latest
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    jobs = {each["version"]: each["job_id"] for each in show(cluster)["versions"]}
    for reply in replies:
        assert getattr(reply, "status_code", None) == 200, getattr(reply, "text", reply)
        (wanted,), (row,) = cluster.answers[jobs[reply.json()["version"]]], reply.json()["data"]
        assert row["prediction"] == pytest.approx(wanted["prediction"], abs=1e-5)


def show(cluster):
    return cluster.call("GET", PATH).json()


@pytest.mark.parametrize("devices", [0, 1])
def test_a_new_version_a_rollback_and_a_killed_worker_lose_no_request(lab, devices):
    first, second = lab.answers
    assert lab.answers[first] != lab.answers[second]
    lab.call("PUT", PATH, json={"job": first, "devices": devices})
    with steady_requests(lab) as latest:
        assert latest()["version"] == 1
        lab.call("PUT", PATH, json={"job": second})
        assert latest()["version"] == 2
        lab.call("POST", f"{PATH}/rollback")
        assert latest()["version"] == 1
        name = show(lab)["worker"]
        (victim,) = [worker for worker in lab.workers if worker.settings["name"] == name]
        victim.kill()
        latest()
        assert show(lab)["worker"] not in (name, None)
    lab.call("DELETE", PATH)
    victim.start()
    victim.wait_for_output("is online")


@pytest.mark.parametrize("name", ["a", "b"], ids=["buffering", "passing"])
def test_a_worker_answers_through_either_proxy(lab, name):
    job_id, wanted = next(iter(lab.answers.items()))
    (other,) = {"a", "b"} - {name}
    lab.call("POST", f"/v1/workers/{other}/drain")
    lab.call("PUT", PATH, json={"job": job_id, "devices": 1})
    assert lab.call("POST", f"{PATH}/predict", json={"inputs": ROWS}).json()["data"] == wanted
    assert show(lab)["worker"] == name
    lab.call("DELETE", PATH)
    lab.call("POST", f"/v1/workers/{other}/undrain")
    wait_until(lambda: '"steady"' not in lab.call("GET", "/v1/workers").text, "the device")


def test_it_is_warm_again_by_itself_after_the_service_is_killed(lab):
    job_id, wanted = next(iter(lab.answers.items()))
    lab.call("PUT", PATH, json={"job": job_id, "devices": 1, "idle_seconds": None})
    lab.service.kill()
    lab.start_service()
    wait_until(lambda: show(lab)["status"] == "ready", "the endpoint")
    assert lab.call("POST", f"{PATH}/predict", json={"inputs": ROWS}).json()["data"] == wanted
    lab.call("DELETE", PATH)
