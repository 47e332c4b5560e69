"""No request gives a 500, and every refusal names the field and the mend."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch
from trainport.spec import DatasetSpec, JobSpec, LossSpec, ParallelSpec


@pytest.mark.parametrize(
    ("change", "field", "advice"),
    [
        ({"epohcs": 3}, "epohcs", "Did you mean 'epochs'?"),
        ({"lr": 0.1}, "lr", "Did you mean 'optimizer.lr'?"),
        ({"learning_rate": 0.1}, "learning_rate", "Did you mean 'optimizer.lr'?"),
        ({"devices": 2}, "devices", "Did you mean 'parallel.devices'?"),
        ({"optimizer.lr": 0.1}, "optimizer.lr", '{"optimizer": {"lr": ...}}'),
        ({"optimizer": {"learning_rate": 1}}, "optimizer.learning_rate", "Did you mean 'lr'?"),
        ({"optimizer": {"epochs": 1}}, "optimizer.epochs", "Did you mean 'epochs'?"),
        ({"optimizer": "adamm"}, "optimizer.name", "Did you mean 'adam"),
        ({"optimizer": 5}, "optimizer", "JSON object"),
        ({"parallel": "DDP"}, "parallel.strategy", "Did you mean 'ddp'?"),
        ({"parallel": {"devices": 0}}, "parallel.devices", "greater than or equal to 1, or 'all'."),
        ({"parallel": {"devices": "al"}}, "parallel.devices", "Did you mean 'all'?"),
        ({"parallel": {"device_ids": [0, -1]}}, "parallel.device_ids.1", "greater than"),
        ({"loss": {"class_weights": [1, -1]}}, "loss.class_weights.1", "greater than 0"),
        ({"loss": {"class_weights": {"a": 0}}}, "loss.class_weights.a", "greater than 0"),
        ({"model": "resnet81"}, "model.name", "Did you mean 'resnet18'?"),
        ({"parallel": {"accelerator": "gpu"}}, "parallel.accelerator", "Did you mean 'cuda'?"),
        ({"dataset": {"name": "ds_" + "0" * 20}}, "dataset.name", "Give it as dataset.id"),
        ({"dataset": {"name": "mnist", "validation": 20}}, "dataset.validation", "0.2 for 20%"),
        ({"dataset": {"id": "penguins.csv"}}, "dataset.id", "as in GET /v1/datasets"),
        ({"init_from": "first"}, "init_from", "a job's id"),
        ({"model": {}}, "model.name", "required"),
        ({"epochs": True}, "epochs", "true or false"),
        ({"name": "a\0b"}, "name", "control characters"),
        ({"name": "\ud800"}, "name", "surrogate"),
        ({"model": {"\ud800": 1}}, "model", "surrogate"),
        ({"\x1b[2J": 1}, "\\x1b[2J", "no such field"),
        ({"seed": 10**30}, "seed", "64 bits"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr", "finite"),
        ({"optimizer": {"lr": "NaN"}}, "optimizer.lr", "finite"),
        ({"max_grad_norm": float("inf")}, "max_grad_norm", "finite"),
    ],
)
def test_a_bad_field_is_named_once_with_its_mend(service, refused, change, field, advice):
    reply = service.http.post("/v1/jobs", content=json.dumps(TINY_JOB | change))
    problem = refused(reply, 422, "invalid_request")
    (error,) = problem["errors"]
    assert error["field"] == field
    assert advice in error["message"]
    assert advice in problem["detail"]


@pytest.mark.parametrize(
    ("body", "status", "advice"),
    [
        (b"", 422, '{"dataset": "synthetic"}'),
        (b"{}", 422, "dataset: This is required"),
        (b"[]", 422, "JSON object"),
        (b"null", 422, "JSON object"),
        (b'"synthetic"', 422, "JSON object"),
        (b'{"dataset": "synthetic", "max_grad_norm": 1e999}', 422, "max_grad_norm: This is NaN or"),
        (b'{"dataset": {"name": "mnist", "name": "x"}}', 422, "dataset.name: This is given twice"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 422, "64 bits"),
        (b'{"tags": ' + b"[" * 50 + b"]" * 50 + b"}", 422, "tags: This is nested"),
        (b"[" * 100_000, 422, "nested"),
        (b'{"tags": [' + b"0," * 60_000 + b"0]}", 422, "50,000 values"),
        (b'{"dataset": "synthetic",}', 400, "line 1, column"),
        (b"job.json", 400, "@job.json"),
        (b'{"name": "caf\xe9"}', 400, "UTF-8"),
        ('{"dataset": "synthetic"}'.encode("utf-16"), 400, "UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_is_refused(service, refused, body, status, advice):
    code = "invalid_json" if status == 400 else "invalid_request"
    assert advice in refused(service.http.post("/v1/jobs", content=body), status, code)["detail"]


@pytest.mark.parametrize("label", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_whatever_its_label_and_after_a_bom(service, label):
    headers = {"Content-Type": label} if label else {}
    body = '{"dataset": "synthetic", "name": "a&b=c+é"}'.encode("utf-8-sig")
    assert (
        service.call("POST", "/v1/jobs", content=body, headers=headers).json()["name"] == "a&b=c+é"
    )


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(service, refused):
    fitting = json.dumps(TINY_JOB).encode().ljust(2**20)
    service.call("POST", "/v1/jobs", content=fitting)
    for content in (fitting + b" ", iter([fitting, b" "])):
        refused(service.http.post("/v1/jobs", content=content), 413, "too_large")
    reports = service.http.post("/v1/workers/assignments/x/reports", content=fitting * 4 + b" ")
    assert "4 MiB" in refused(reports, 413, "too_large")["detail"]


def test_a_flood_of_mistakes_gets_a_short_answer(service, refused):
    reply = service.http.post("/v1/jobs", json={f"{n:x<200}": 0 for n in range(2000)})
    assert len(refused(reply, 422, "invalid_request")["errors"]) == 20
    assert len(reply.content) < 20_000


@pytest.mark.parametrize(
    ("path", "field", "advice"),
    [
        ("/v1/jobs?staus=queued", "staus", "Did you mean 'status'?"),
        ("/v1/jobs?status=canceled", "status", "Did you mean 'cancelled'?"),
        ("/v1/jobs?tag=a&tag=b", "tag", "twice"),
        ("/v1/jobs?tag=%00", "tag", "control characters"),
        ("/v1/jobs?limit=1001", "limit", "1000"),
        ("/v1/jobs?after=3", "after", "job_"),
        ("/v1/models?after=nothing", "after", "not in this list"),
        ("/v1/me?x=1", "x", "takes none"),
        ("/v1/jobs/{id}?wait=nan", "wait", "finite"),
        ("/v1/jobs/{id}?wait=61", "wait", "60"),
        ("/v1/jobs/{id}/metrics?format=cvs", "format", "Did you mean 'csv'?"),
        ("/v1/jobs/{id}/events?after=" + "9" * 30, "after", "less than"),
        ("/v1/jobs/{id}/stream?after=-1", "after", "greater than"),
        ("/v1/jobs/{id}/logs?tail=" + "9" * 5000, "tail", "maximum size"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_query_parameter_is_named(service, refused, path, field, advice):
    reply = service.http.get(path.format(id=service.submit(TINY_JOB)))
    (error,) = refused(reply, 422, "invalid_request")["errors"]
    assert error["field"] == field
    assert advice in error["message"]


def test_the_largest_integers_overflow_nothing(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment, largest = worker.take(), 2**63 - 1
    worker.report(assignment, epoch(largest))
    problem = refused(worker.call_reports(assignment, [epoch(1, "x")]), 422, "invalid_request")
    assert problem["errors"][0]["field"] == "reports.0.epoch.loss"
    for route in ("events", "metrics"):
        assert service.get(f"/v1/jobs/{job_id}/{route}", after=largest)["data"] == []
    reply = service.http.get(f"/v1/jobs/{job_id}/stream", headers={"Last-Event-ID": "9" * 30})
    assert refused(reply, 422, "invalid_request")["errors"][0]["field"] == "Last-Event-ID"


def test_every_route_of_a_job_that_does_not_exist_gives_404(service, refused):
    bodies = {"evaluate": {"dataset": "ds_" + "0" * 20}, "recommend": {"users": ["a"]}}
    for path, methods in service.get("/openapi.json")["paths"].items():
        for method in methods if path.startswith("/v1/jobs/{job_id}") else ():
            url, body = path.format(job_id="%00%ff", name="x"), bodies.get(path.rpartition("/")[2])
            reply = service.http.request(method, url, json=body)
            assert "GET /v1/jobs" in refused(reply, 404, "not_found")["detail"]


def test_a_trailing_slash_is_answered_without_a_redirect(service):
    assert service.http.post("/v1/jobs/", json=TINY_JOB).status_code == 201


def test_a_wrong_path_or_method_is_a_problem_too(service, refused):
    assert "/docs" in refused(service.http.get("/jobs"), 404, "not_found")["detail"]
    reply = service.http.put("/v1/jobs")
    refused(reply, 405, "method_not_allowed")
    assert reply.headers["allow"] == "GET, POST"


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "example.com"}, "foreign_host"),
        ({"Host": "localhost.example.com"}, "foreign_host"),
        ({"Host": "127.0.0.1.example.com:8000"}, "foreign_host"),
        ({"Host": "[::1"}, "foreign_host"),
        ({"Origin": "https://example.com"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, "foreign_origin"),
    ],
)
def test_a_foreign_host_or_origin_is_refused(service, refused, headers, code):
    refused(service.http.post("/v1/jobs", json=TINY_JOB, headers=headers), 403, code)
    assert service.get("/v1/jobs")["data"] == []


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "127.0.0.2:8080", "[::1]:8000"])
def test_loopback_on_any_port_is_served_as_through_a_tunnel(service, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert service.call("GET", "/healthz", headers=headers).json()["status"] == "ok"


def objects(model, values):
    return st.dictionaries(st.sampled_from(list(model.model_fields)), values, max_size=3)


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=5)
    | st.sampled_from(["all", "synthetic", "ddp", "mlp", "balanced", 1, 2, 0.5])
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(), SCALARS, max_size=2)
PARTS = {"dataset": DatasetSpec, "loss": LossSpec, "parallel": ParallelSpec}


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
@given(
    fields=objects(JobSpec, VALUES),
    parts=st.fixed_dictionaries({}, optional={k: objects(v, VALUES) for k, v in PARTS.items()}),
)
def test_no_spec_gives_a_500(service, fields, parts):
    body = json.dumps(TINY_JOB | fields | parts)
    reply = service.http.post("/v1/jobs?dry_run=true", content=body)
    is_barred = reply.status_code == 403 and reply.json()["code"] == "code_not_allowed"
    assert reply.status_code in (200, 422) or is_barred
    assert reply.status_code == 200 or reply.json()["errors"]
