"""What a key allows, and what becomes of its calls when it is revoked."""

import socket

import httpx
import pytest

from tests.service.conftest import Service
from tests.service.samples import TABLE
from tests.support.cluster import TINY_JOB, wait_until


def test_a_401_has_a_challenge_and_says_how_to_get_a_key(team, refused):
    revoked = team.new_key("carol")
    team.revoke(revoked)
    for header, code in {
        "": "missing_key",
        f"Basic {team.admin_key}": "missing_key",
        f"Bearer {team.admin_key[:-1]}": "invalid_key",
        b"Bearer tpk_\xff": "invalid_key",
        f"Bearer {revoked}": "revoked_key",
    }.items():
        reply = team.http.get("/v1/nothing", headers={"Authorization": header})
        assert "trainport keys create" in refused(reply, 401, code)["detail"]
        assert reply.headers["www-authenticate"].startswith("Bearer ")
        assert team.admin_key[:-1] not in reply.text
    assert team.http.get(
        "/v1/jobs", headers={"Authorization": f"bearer  {team.admin_key}"}
    ).is_success


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/datasets", "/v1/workers/sync"])
def test_a_stranger_is_refused_before_any_of_the_body_is_asked_for(team, path):
    url = httpx.URL(team.url)
    with socket.create_connection((url.host, url.port), timeout=30) as link:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\nExpect: 100-continue\r\n"
        link.sendall(f"{head}\r\n".encode())
        assert link.recv(4096).startswith(b"HTTP/1.1 401")


def test_with_keys_any_host_and_origin_will_do_but_no_other_page_may_read(team):
    headers = {"Host": "trainport.example", "Origin": "https://proxy.example"}
    reply = team.call("GET", "/v1/jobs", headers=headers)
    assert "access-control-allow-origin" not in reply.headers


def test_a_route_has_one_name_in_the_metrics_whoever_refuses_the_call(team):
    for caller in (team.member("gus"), team.http):
        caller.post("/v1/workers/absent/undrain")
    metrics = team.call("GET", "/metrics").text
    for status in (403, 404):
        assert f'route="/v1/workers/{{name}}/undrain",status="{status}"' in metrics


def test_keys_are_stored_only_as_hashes(team):
    key = team.new_key("findable-owner")
    stored = b"".join(path.read_bytes() for path in team.data_dir.glob("service.db*"))
    assert b"findable-owner" in stored
    assert key.removeprefix("tpk_").encode() not in stored


def test_jobs_and_idempotency_keys_belong_to_the_owner_whichever_key_is_used(team, refused):
    first, second, other = team.member("dana"), team.member("dana"), team.member("eli")
    jobs = [
        caller.post("/v1/jobs", json=TINY_JOB, headers={"Idempotency-Key": "same"}).json()
        for caller in (first, second, other)
    ]
    assert [job["owner"] for job in jobs] == ["dana", "dana", "eli"]
    assert jobs[0]["id"] == jobs[1]["id"] != jobs[2]["id"]
    cancel = f"/v1/jobs/{jobs[0]['id']}/cancel"
    assert "'dana'" in refused(other.post(cancel), 403, "not_owner")["detail"]
    assert team.job(jobs[0]["id"])["status"] == "queued"
    assert second.post(cancel).json()["status"] == "cancelled"
    assert team.order("cancel", jobs[2]["id"])["status"] == "cancelled"
    refused(other.post("/v1/jobs/job_0/cancel"), 404, "not_found")


def test_a_search_by_content_finds_only_the_callers_own_files(team):
    dana, eli = team.member("dana"), team.member("eli")
    dana.post("/v1/files", files={"file": ("other", b"other")})
    file = dana.post("/v1/files", files={"file": ("table", TABLE)}).json()
    query = {"sha256": file["sha256"]}
    assert dana.get("/v1/files", params=query).json()["data"] == [file]
    assert eli.get("/v1/files", params=query).json()["data"] == []


def test_revoking_a_key_ends_its_open_calls_and_no_others(team, refused, meanwhile):
    leaving, staying = team.member("finn"), team.member("finn")
    worker = team.fake()
    job = f"/v1/jobs/{team.submit(TINY_JOB)}"
    assignment = worker.take()
    polls = [meanwhile(caller.get, job, params={"wait": 60}) for caller in (leaving, staying)]
    held = meanwhile(worker.call_sync, wait_seconds=30)
    with (
        leaving.stream("GET", f"{job}/stream") as events,
        leaving.stream("GET", f"{job}/logs", params={"follow": True}) as logs,
    ):
        team.revoke(leaving.key)
        assert b"event: status" in events.read()
        assert logs.read() == b""
    refused(polls[0].result(), 401, "revoked_key")
    assert not held.done()
    worker.exit(assignment)
    assert polls[1].result().json()["status"] == "succeeded"


def test_a_download_that_is_cut_by_revocation_cannot_pass_for_whole(team):
    worker, job_id = team.fake(), team.submit(TINY_JOB)
    assignment = worker.take()
    worker.put_artifact(assignment, "large", bytes(2**25))  # More than the sockets buffer.
    worker.exit(assignment)
    finn = team.member("finn")
    with finn.stream("GET", f"/v1/jobs/{job_id}/artifacts/large") as download:
        team.revoke(finn.key)
        wait_until(lambda: finn.get("/v1/jobs").status_code == 401, "the revocation")
        with pytest.raises(httpx.RemoteProtocolError):
            download.read()


def test_another_key_cannot_adopt_a_workers_assignments(team, refused):
    worker = team.fake()
    team.submit(TINY_JOB)
    assignment = worker.take()
    twin = team.fake(online=False, boot=worker.offer["boot"])
    refused(twin.call_sync(), 409, "name_taken")
    refused(twin.call_reports(assignment, []), 403, "not_assigned")
    worker.exit(assignment)


def test_a_worker_whose_key_is_revoked_goes_offline_without_waiting_for_its_lease(team):
    revoked, job_id = team.fake(), team.submit(TINY_JOB)
    revoked.take()
    other = team.fake("other")
    team.revoke(revoked.key)
    wait_until(lambda: team.job(job_id)["attempt"] == 2, "the job to move")
    assert team.worker()["status"] == "offline"
    other.exit(other.take())
    assert team.job(job_id)["status"] == "succeeded"


def test_the_first_key_takes_a_worker_that_has_none_offline_at_once(tmp_path):
    with Service(tmp_path, lease_seconds=600) as service:
        service.fake()
        service.http.headers["Authorization"] = f"Bearer {service.new_key('ada')}"
        wait_until(lambda: service.worker()["status"] == "offline", "the worker to be shut out")
        assert service.job(service.submit(TINY_JOB))["status"] == "queued"


@pytest.mark.parametrize("path", ["/v1/datasets", "/v1/files"])
def test_an_upload_with_a_key_is_made_once_for_each_owner(team, refused, meanwhile, path):
    def send(caller, content=TABLE, **fields):
        file, key = {"file": ("t.csv", content)}, {"Idempotency-Key": "once"}
        return caller.post(path, files=file, data=fields, headers=key)

    ada = team.member("ada")
    first, second = (sent.result() for sent in [meanwhile(send, ada), meanwhile(send, ada)])
    assert (first.status_code, second.status_code, first.json()) == (201, 201, second.json())
    refused(send(ada, TABLE.replace(b"red", b"tan")), 422, "idempotency_key_reused")
    refused(send(ada, name="another"), 422, "idempotency_key_reused")
    assert len(team.files()) == len(team.get(path)["data"]) == 1
    assert send(team.member("bob")).json()["owner"] == "bob"
    ada.delete(first.headers["Location"])
    assert send(ada).json()["id"] != first.json()["id"]


def test_a_failed_dataset_is_read_again_when_its_upload_is_repeated(team):
    upload = {"files": {"file": ("t.zip", b"PK\3\4")}, "headers": {"Idempotency-Key": "once"}}
    first = team.call("POST", "/v1/datasets?wait=0", **upload).json()["id"]
    assert team.get(f"/v1/datasets/{first}", wait=60)["status"] == "failed"
    second = team.call("POST", "/v1/datasets?wait=0", **upload).json()["id"]
    assert [dataset["id"] for dataset in team.get("/v1/datasets")["data"]] == [second] != [first]
