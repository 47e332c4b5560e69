"""Versions, devices and limits of endpoints, with scripted workers."""

import json
import socket
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

from tests.service.samples import ARRAY_METADATA
from tests.support.cluster import TINY_JOB, on, wait_until
from trainport.client import Client
from trainport.endpoints import MAX_VERSIONS
from trainport.link import Began
from trainport.settings import ServiceSettings
from trainport_service.data.limiter import MAX_UNDER_WAY
from trainport_service.upkeep.backup import back_up

PATH = "/v1/endpoints/spam"
ROW = {"inputs": [[1, 2]]}


@pytest.fixture
def worker(service):
    return service.fake()


@pytest.fixture
def link(worker):
    return worker.link()


@pytest.fixture
def job_id(service, worker):
    return service.trained(worker, ARRAY_METADATA)


@pytest.fixture
def put(service):
    return lambda job_id, **more: service.http.put(PATH, json={"job": job_id, **more})


@pytest.fixture
def ask(service, meanwhile):
    return lambda: meanwhile(service.http.post, f"{PATH}/predict", json=ROW)


@pytest.fixture
def served(ask, link):
    """The version that answers, and the weights that its worker was given."""

    def by():
        reply, order = ask(), link.take()
        weights = link.weights(order)
        link.answer(order, [{"prediction": 1}])
        assert reply.result().headers["trainport-version"] == str(reply.result().json()["version"])
        return reply.result().json()["version"], weights

    return by


def train_on(service, worker, job_id, weights):
    service.order("resume", job_id, epochs=service.job(job_id)["spec"]["epochs"] + 1)
    assignment = worker.take()
    worker.put_artifact(assignment, "model.safetensors", weights)
    worker.exit(assignment)


def test_a_version_keeps_its_weights_and_its_job(service, worker, job_id, put, served, refused):
    assert [put(job_id, idle_seconds=77).status_code, put(job_id).status_code] == [201, 200]
    train_on(service, worker, job_id, b"second")
    assert served() == (1, b"weights")
    shown = put(job_id).json()
    assert [each["version"] for each in shown["versions"]] == [2, 1]
    assert (shown["status"], shown["worker"], shown["idle_seconds"]) == ("ready", "fake", 77)
    assert served() == (2, b"second")
    assert service.call("POST", f"{PATH}/rollback").json()["version"] == 1
    assert served() == (1, b"weights")
    refused(service.http.post(f"{PATH}/rollback"), 409, "no_earlier_version")
    refused(service.http.post(f"{PATH}/rollback", json={"version": 3}), 422, "invalid_request")
    assert service.call("POST", f"{PATH}/rollback", json={"version": 2}).json()["version"] == 2

    assert "spam" in refused(service.http.delete(f"/v1/jobs/{job_id}"), 409, "in_use")["detail"]
    prune = {"older_than_seconds": 0}
    assert service.call("POST", "/v1/prune", json=prune).json()["jobs"] == 0
    service.call("DELETE", PATH)
    refused(service.http.post(f"{PATH}/predict", json=ROW), 404, "not_found")
    assert service.call("POST", "/v1/prune", json=prune).json()["jobs"] == 1


def test_a_rollback_passes_over_a_version_that_was_rolled_back(service, worker, link, job_id, put):
    put(job_id)
    for number in (2, 3):
        train_on(service, worker, job_id, b"bad %d" % number)
        assert put(job_id).json()["version"] == number
        assert service.call("POST", f"{PATH}/rollback").json()["version"] == 1
    service.call("POST", f"{PATH}/rollback", json={"version": 3})
    with Client(service.url) as client:
        assert client.rollback("spam").version == 1


def test_endpoints_are_listed_in_pages(service, link, job_id):
    for name in "bca":
        service.call("PUT", f"/v1/endpoints/{name}", json={"job": job_id})
    pages = [service.get("/v1/endpoints", limit=2, **after) for after in ({}, {"after": "b"})]
    found = [([each["name"] for each in page["data"]], page["has_more"]) for page in pages]
    assert found == [(["a", "b"], True), (["c"], False)]


def test_an_endpoint_gets_a_gpu_that_is_larger_than_its_weights(service, worker, job_id, put):
    train_on(service, worker, job_id, bytes(2000))
    cards = service.fake("cards", accelerator="cuda", online=False)
    cards.offer["devices"] = [{"name": "gpu", "memory_bytes": size} for size in (1999, 2001, 1999)]
    cards.sync()
    link = cards.link()
    assert put(job_id, devices=1).json()["status"] == "ready"
    assert [load.device for load in link.models.values()] == [1]


def test_only_so_many_versions_are_kept_and_a_backup_has_their_weights(
    service, worker, link, job_id, put, tmp_path
):
    for number in range(MAX_VERSIONS + 1):
        train_on(service, worker, job_id, b"weights %d" % number)
        versions = put(job_id).json()["versions"]
    assert [each["version"] for each in versions] == [*range(MAX_VERSIONS + 1, 1, -1)]
    assert len(service.files()) == MAX_VERSIONS + 1  # And one model.json.
    place = {name: service._settings.get(name) for name in ("data_dir", "database_url")}
    contents = back_up(ServiceSettings(**place), tmp_path / "backup")
    assert contents.tables["endpoint_versions"].rows == MAX_VERSIONS
    assert set(contents.files) == {path.name for path in service.files()}
    wait_until(lambda: len(link.models) == 1, "the earlier versions to be unloaded")


def test_the_old_version_answers_until_the_new_is_warm_and_stays_if_that_fails(
    service, worker, link, job_id, put, served, meanwhile, refused
):
    put(job_id)
    train_on(service, worker, job_id, b"second")
    link.loads = False
    switch, load = meanwhile(put, job_id), link.take()
    assert served() == (1, b"weights")
    link.fail(load, "invalid_model", "No such layer.")
    assert "No such layer." in refused(switch.result(), 502, "errand_failed")["detail"]
    assert (served(), len(service.get(PATH)["versions"])) == ((1, b"weights"), 1)
    switch = meanwhile(put, job_id)
    link.send(Began(id=link.take().id))
    assert switch.result().json()["version"] == 2


def test_a_request_in_flight_goes_to_another_worker(service, link, job_id, put, ask):
    put(job_id)
    heir = service.fake("heir").link()
    reply, _ = ask(), link.take()
    link.close()
    heir.answer(heir.take(), [{"prediction": 5}])
    assert reply.result().json()["data"] == [{"prediction": 5}]
    assert service.get(PATH)["worker"] == "heir"


def test_a_caller_who_hangs_up_stops_the_work(service, link, job_id, put):
    put(job_id)
    body = json.dumps(ROW)
    head = f"POST {PATH}/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection((service.http.base_url.host, service.http.base_url.port)) as own:
        own.sendall(f"{head}\r\n\r\n{body}".encode())
        order = link.take()
    wait_until(lambda: order.id in link.ended, "the order to stop")


def test_overload_is_refused_at_once_and_counted(service, link, job_id, put, ask, refused):
    put(job_id)
    replies = [ask() for _ in range(MAX_UNDER_WAY + 1)]
    (excess,), admitted = wait(replies, 60, FIRST_COMPLETED)
    refused(excess.result(), 429, "busy")
    assert excess.result().headers["retry-after"] == "1"
    for _ in admitted:
        link.answer(link.take(), [{"prediction": 1}])
    assert {reply.result().status_code for reply in admitted} == {200}
    metrics = service.call("GET", "/metrics").text
    for line in (
        'trainport_endpoint_requests_total{endpoint="spam",outcome="busy"} 1.0',
        f'trainport_endpoint_requests_total{{endpoint="spam",outcome="answered"}} {MAX_UNDER_WAY}',
        'trainport_endpoints{status="ready"} 1.0',
        'trainport_warm_models{worker="fake"} 1.0',
    ):
        assert line in metrics


def test_an_endpoint_holds_its_device_until_it_is_idle(service, worker, link, job_id, put, served):
    put(job_id, devices=1, idle_seconds=None)
    ((_, load),) = link.models.items()
    devices = service.worker()["devices"]
    assert ([each["endpoint"] for each in devices], load.device) == (["spam", None], 0)
    assert service.worker()["free_devices"] == 1
    wide = service.submit(TINY_JOB | on("ddp", 2))
    assert service.job(wide)["status_reason"].endswith("to fall idle or be deleted: spam.")
    service.submit(TINY_JOB | on("auto", "all"))
    narrow = worker.take()
    assert narrow.devices == [1]
    worker.exit(narrow)

    put(job_id, idle_seconds=1)
    assignment = worker.take()
    assert (assignment.job_id, service.get(PATH)["status"], link.models) == (wide, "idle", {})
    worker.exit(assignment)
    assert served() == (1, b"weights")


def test_an_endpoint_waits_for_a_device_ahead_of_jobs_and_moves_with_its_worker(
    service, worker, link, job_id, put, ask, meanwhile
):
    service.submit(TINY_JOB | on("ddp", 2))
    running, later = worker.take(), service.submit(TINY_JOB | on("ddp", 2))
    made = meanwhile(put, job_id, devices=1)
    assert not wait([made], 0.5).done
    worker.exit(running)
    assert (made.result().json()["status"], service.job(later)["status"]) == ("ready", "queued")
    service.order("cancel", later)

    heir = service.fake("heir").link()
    reply, _ = ask(), link.take()
    link.close()  # Its lease lasts for minutes yet.
    heir.answer(heir.take(), [{"prediction": 5}])
    assert reply.result().status_code == 200
    assert [service.worker(name)["free_devices"] for name in ("fake", "heir")] == [2, 1]


def test_bad_names_and_settings_are_refused_by_name(service, job_id, put, refused):
    for name, body, field in [
        ("Spam", {}, "name"),
        ("s" * 64, {}, "name"),
        (job_id, {}, "name"),
        ("spam", {"devices": 2}, "devices"),
        ("spam", {"idle_seconds": 0}, "idle_seconds"),
        ("spam", {"idle": 5}, "idle"),
        ("spam", {"job": "spam"}, "job"),
    ]:
        reply = service.http.put(f"/v1/endpoints/{name}", json={"job": job_id} | body)
        assert refused(reply, 422, "invalid_request")["errors"][0]["field"] == field
    refused(service.http.put(PATH, content=b" " * (2**20 + 1)), 413, "too_large")
    refused(put("job_" + "0" * 20), 404, "not_found")
    refused(put(service.submit(TINY_JOB)), 409, "no_model")
    assert service.get("/v1/endpoints")["data"] == []


def test_the_limits_of_a_jobs_predict_hold(service, link, job_id, put, refused):
    put(job_id)
    predict = f"{PATH}/predict"
    refused(service.http.post(predict, content=b" " * (2**24 + 1)), 413, "too_large")
    refused(service.http.post(predict, json={"inputs": [[1, 2]] * 100_001}), 422, "invalid_request")
    problem = refused(service.http.post(predict, json=ROW | {"base": True}), 422, "invalid_request")
    assert problem["errors"][0]["field"] == "base"
