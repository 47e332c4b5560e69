"""Datasets and files: how they come in, and what is left when they do not."""

import hashlib
import io
import socket
from contextlib import ExitStack, contextmanager

import psutil
import pyarrow.parquet as pq
import pytest

from tests.service.samples import TABLE
from tests.support.cluster import wait_until
from trainport_service.data.limiter import MAX_UNDER_WAY, READ_AT_ONCE
from trainport_service.ingest.limits import MAX_BYTES

FORM = {"Content-Type": "multipart/form-data; boundary=cut"}
END = b"--cut--\r\n"


def part(name, content, filename=None):
    named = b"" if filename is None else b'; filename="%s"' % filename
    return b'--cut\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n' % (
        name,
        named,
        content,
    )


@contextmanager
def unfinished_upload(service, length=10**9, path="/v1/datasets"):
    with socket.create_connection((service.http.base_url.host, service.http.base_url.port)) as link:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        head += f"Authorization: Bearer {service.admin_key}\r\n" if service.admin_key else ""
        head += f"Content-Type: {FORM['Content-Type']}\r\n\r\n"
        link.sendall(head.encode() + part(b"file", TABLE, b"data.csv"))
        yield link


def test_an_upload_is_described_listed_trained_on_and_deleted(service, refused):
    body = part(b"name", "größe".encode()) + part(b"file", TABLE, b"t.csv") + part(b"sheet", b"")
    body += part(b"types", b"size:category") + END
    pieces = (body[start : start + 7] for start in range(0, len(body), 7))
    reply = service.http.post("/v1/datasets", content=pieces, headers=FORM)
    dataset, path = reply.json(), reply.headers["Location"]
    assert (reply.status_code, dataset["status"], dataset["name"]) == (201, "ready", "größe")
    assert (dataset["kind"], dataset["rows"], dataset["path"]) == ("table", 60, None)
    assert [c["type"] for c in dataset["columns"]] == ["number", *["category"] * 3]
    assert service.get("/v1/datasets")["data"] == [service.get(path)] == [dataset]
    assert [file.stat().st_size for file in service.files()] == [dataset["size_bytes"]]

    spec = {"dataset": {"id": dataset["id"], "target": "label"}}
    submit = {"json": spec, "headers": {"Idempotency-Key": "once"}}
    dry = service.call("POST", "/v1/jobs?dry_run=true", json=spec).json()
    job = service.call("POST", "/v1/jobs", **submit).json()
    assert [warning["code"] for warning in job["warnings"]] == ["columns_left_out"]
    assert job["warnings"] == dry["warnings"]
    assert job["id"] in refused(service.http.delete(path), 409, "in_use")["detail"]

    worker = service.fake(online=False)
    assignment = worker.take()
    stored = assignment.dataset.files["data.parquet"]
    assert stored.url.startswith(f"/v1/workers/assignments/{assignment.id}/")
    assert pq.read_table(io.BytesIO(worker.fetch(stored)))["id"].to_pylist() == list(range(1, 61))
    refused(worker.http.get(stored.url.replace("/dataset/", "/validation/")), 404, "not_found")
    worker.exit(assignment, "failed")
    refused(worker.http.get(stored.url), 409, "assignment_ended")

    service.call("DELETE", path)
    assert service.files() == []
    refused(service.http.get(path), 404, "not_found")
    refused(service.http.post(f"/v1/jobs/{job['id']}/resume"), 409, "input_deleted")
    assert service.call("POST", "/v1/jobs", **submit).json()["id"] == job["id"]
    problem = refused(service.http.post("/v1/jobs", json=spec), 422, "invalid_request")
    assert problem["errors"][0]["field"] == "dataset.id"


def test_data_that_cannot_be_read_is_refused_with_the_cause_and_not_kept(service, refused):
    problem = refused(service.upload(TABLE, types="colur:text"), 422, "invalid_request")
    assert problem["errors"][0]["field"] == "types"
    assert "'colour'" in problem["detail"]
    assert (service.get("/v1/datasets")["data"], service.files()) == ([], [])


def test_slow_readings_answer_202_run_two_at_once_and_end_as_ready_or_failed(service, refused):
    replies = [service.upload(content, params={"wait": 0}) for content in (TABLE, b"", TABLE)]
    assert len(service.service.descendants()) <= READ_AT_ONCE
    assert {(r.status_code, r.json()["status"]) for r in replies} == {(202, "processing")}
    good, bad, last = (reply.json()["id"] for reply in replies)
    early = service.http.post("/v1/jobs", json={"dataset": last})
    assert "still being read" in refused(early, 422, "invalid_request")["detail"]
    service.call("DELETE", f"/v1/datasets/{last}")

    assert service.get(f"/v1/datasets/{good}", wait=60)["rows"] == 60
    failed = service.get(f"/v1/datasets/{bad}", wait=60)
    assert (failed["status"], failed["error"]["code"]) == ("failed", "invalid_data")
    spec = {"dataset": {"id": good, "target": "label", "validation": bad}}
    problem = refused(service.http.post("/v1/jobs", json=spec), 422, "invalid_request")
    assert problem["errors"][0]["field"] == "dataset.validation"
    assert failed["error"]["message"] in problem["detail"]

    first = service.get("/v1/datasets", limit=1)
    assert ([each["id"] for each in first["data"]], first["has_more"]) == ([bad], True)
    assert [each["id"] for each in service.get("/v1/datasets", after=bad)["data"]] == [good]
    assert len(service.files()) == 1


def test_a_crash_fails_what_was_being_read_and_keeps_the_rest(own_service, refused):
    service = own_service()
    no_root = service.http.post("/v1/datasets", json={"path": "photos"})
    assert "--data-root" in refused(no_root, 422, "invalid_request")["detail"]
    service.dataset(TABLE)
    service.dataset(b"weights", to="/v1/files")
    kept = set(service.files())
    path = service.upload(TABLE, params={"wait": 0}).headers["Location"]
    service.service.kill()
    service.start_service()
    dataset = service.get(path)
    assert (dataset["status"], dataset["error"]["code"]) == ("failed", "interrupted")
    assert set(service.files()) == kept


FILE = part(b"file", TABLE, b"t.csv")
BAD_FORMS = {
    "cut off": (FILE, 400, "closing boundary"),
    "not a form": (b"a,b\n1,2\n", 400, "closing boundary"),
    "broken header": (b"--cut\r\nno colon\r\n\r\n" + END, 400, "not a whole"),
    "nameless part": (b"--cut\r\nA: b\r\n\r\nx\r\n" + END, 400, "no name"),
    "no file": (part(b"name", b"x") + END, 422, "-F file=@"),
    "misnamed file": (part(b"data", TABLE, b"t.csv") + END, 422, "-F file=@"),
    "two files": (FILE + FILE + END, 422, "several"),
    "file and path": (FILE + part(b"path", b"a") + END, 422, "one of them"),
    "unknown option": (FILE + part(b"delimeter", b";") + END, 422, "'delimiter'"),
    "repeated option": (part(b"sheet", b"a") * 2 + FILE + END, 422, "twice"),
    "bad option": (FILE + part(b"encoding", b"klingon") + END, 422, "encoding: Name a text"),
    "bad type": (FILE + part(b"types", b"a:numbr") + END, 422, "'number'"),
    "deep option": (FILE + part(b"types", b'{"a":' * 100_000) + END, 422, "nested"),
    "half a character": (FILE + part(b"columns", rb'["\ud800"]') + END, 422, "not text"),
    "blank name": (FILE + part(b"name", " \u00a0\u200b".encode()) + END, 422, "blank"),
    "not utf-8": (FILE + part(b"name", b"\xff") + END, 422, "UTF-8"),
    "huge option": (part(b"name", b"x" * 2**21) + FILE + END, 413, "1 MiB"),
}


@pytest.mark.parametrize("case", BAD_FORMS)
def test_a_bad_form_is_refused_with_the_cause(service, case):
    body, status, words = BAD_FORMS[case]
    reply = service.http.post("/v1/datasets", content=body, headers=FORM)
    assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text


def test_a_file_that_is_not_sent_as_a_form_is_told_how_to_be(service):
    for path, headers in [
        ("/v1/datasets", {"Content-Type": "text/csv"}),
        ("/v1/files", {}),
        ("/v1/files", {"Content-Type": "multipart/form-data"}),
    ]:
        reply = service.http.post(path, content=TABLE, headers=headers)
        assert reply.status_code in (400, 422)
        assert "multipart" in reply.json()["detail"]


def test_a_column_of_times_without_a_date_says_so(service):
    rows = "".join(f"08:{n:02},2024-03-01 08:{n:02}\n" for n in range(60))
    columns = service.upload(f"opens,sold\n{rows}".encode()).json()["columns"]
    assert [column["time_of_day"] for column in columns] == [True, False]


def test_too_large_an_upload_is_refused_before_it_is_sent(service):
    with unfinished_upload(service, 2 * MAX_BYTES) as link:
        assert link.recv(100).startswith(b"HTTP/1.1 413")


def test_uploads_past_the_limit_are_refused_and_dropped_ones_leave_nothing(service, refused):
    with ExitStack() as stack:
        for _ in range(MAX_UNDER_WAY):
            stack.enter_context(unfinished_upload(service))
        wait_until(lambda: len(service.files()) == MAX_UNDER_WAY, "every upload to begin")
        refused(service.upload(TABLE), 429, "busy")
    wait_until(lambda: not service.files(), "the scratch folders to go")
    refused(service.upload(TABLE, header="perhaps"), 422, "invalid_request")


@pytest.mark.parametrize(
    ("filename", "shown"),
    [
        (b"../../etc/w.bin", "w.bin"),
        (b"C:\\Users\\w.bin", "w.bin"),
        (b"a\x1b[2J\xff", "a [2J\ufffd"),
        (b"", "unnamed"),
        (b"x" * 1000, "x" * 200),
    ],
)
def test_a_files_own_name_is_only_ever_shown(service, filename, shown):
    body = part(b"file", b"content", filename) + END
    reply = service.call("POST", "/v1/files", content=body, headers=FORM)
    assert reply.json()["name"] == shown
    assert reply.json()["sha256"] == hashlib.sha256(b"content").hexdigest()
    assert service.get("/v1/files")["data"] == [service.get(reply.headers["Location"])]
    assert [file.read_bytes() for file in service.files()] == [b"content"]


@pytest.mark.parametrize("filename", [b"large", None])
def test_a_large_upload_does_not_pass_through_memory(service, filename):
    process, sizes = psutil.Process(service.service.process.pid), []

    def body():
        yield part(b"file", b"", filename)[:-2]
        for _ in range(128):
            sizes.append(process.memory_info().rss)
            yield bytes(2**20)
        yield b"\r\n" + END

    stored = service.call("POST", "/v1/files", content=body(), headers=FORM).json()
    assert stored["size_bytes"] == 2**27
    assert max(sizes) - sizes[0] < 2**25
