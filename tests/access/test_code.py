"""Users' code runs only where the service and the submitter's key both allow it."""

from tests.access.conftest import Team
from tests.service.samples import ARRAY_METADATA
from tests.support.cluster import TINY_JOB

CODE_JOB = TINY_JOB | {"model": {"name": "custom", "code": "class Net: ...", "class": "Net"}}


def test_code_needs_both_the_service_and_the_key(tmp_path, refused):
    def advice(reply):
        return refused(reply, 403, "code_not_allowed")["detail"]

    with Team(tmp_path, allow_code=True) as team:
        worker = team.fake(online=False)
        worker.offer["allows_code"] = True
        worker.sync()
        job_id = team.trained(worker, ARRAY_METADATA, CODE_JOB)
        heir = {"dataset": TINY_JOB["dataset"], "init_from": job_id}
        plain_admin = team.member("root", "admin")
        for spec in (CODE_JOB, heir):
            for dry_run in (False, True):
                reply = plain_admin.post("/v1/jobs", json=spec, params={"dry_run": dry_run})
                assert "keys create root --role admin --allow-code" in advice(reply)
                assert "start the service" not in advice(reply)
        assert team.member("jo", allow_code=True).post("/v1/jobs", json=heir).status_code == 201

        team.service.stop()
        team.service.settings["allow_code"] = False
        team.start_service()
        job = f"/v1/jobs/{job_id}"
        for reply in (
            team.http.post("/v1/jobs", json=CODE_JOB),
            team.http.post("/v1/jobs", json=heir),
            team.http.post(f"{job}/resume", json={"epochs": 9}),
            team.http.post(f"{job}/predict", json={"inputs": [[0, 1]]}),
            team.http.get(f"{job}/artifacts/model.onnx"),
        ):
            assert "start the service and a worker with --allow-code" in advice(reply)
            assert "keys create" not in advice(reply)
        assert team.artifact(job_id, "model.safetensors") == b"weights"


def test_queued_code_waits_while_the_service_allows_none(tmp_path):
    with Team(tmp_path, allow_code=True) as team:
        job_id = team.submit(CODE_JOB)
        team.service.stop()
        team.service.settings["allow_code"] = False
        team.start_service()
        worker = team.fake(online=False)
        worker.offer["allows_code"] = True
        worker.sync()
        job = team.job(job_id)
    assert job["status"] == "queued"
    assert "Start it with --allow-code" in job["status_reason"]


def test_only_its_owner_can_run_a_script_again_with_its_hidden_env(tmp_path, refused):
    with Team(tmp_path, allow_code=True) as team:
        worker = team.fake(online=False)
        worker.offer["allows_code"] = True
        jo = team.member("jo", allow_code=True)
        script = {"code": "pass", "env": {"TOKEN": "hunter-two", "MODE": "slow"}}
        first = jo.post("/v1/jobs", json={"script": script}).json()
        worker.exit(worker.take())
        spec = first["spec"]
        spec["script"]["env"]["MODE"] = "fast"

        for other in (team.member("kim", allow_code=True), team.http):
            problem = refused(other.post("/v1/jobs", json=spec), 422, "invalid_request")
            assert problem["errors"][0]["field"] == "script.env.TOKEN"
        again = {"json": spec, "headers": {"Idempotency-Key": "again"}}
        replies = [jo.post("/v1/jobs?dry_run=true", json=spec), jo.post("/v1/jobs", **again)]
        jo.delete(f"/v1/jobs/{first['id']}")
        replies.append(jo.post("/v1/jobs", **again))
        assert [reply.status_code for reply in replies] == [200, 201, 201]
        assert replies[1].json()["id"] == replies[2].json()["id"]
        assert not any("hunter-two" in reply.text for reply in replies)
        assert worker.take().env == {"TOKEN": "hunter-two", "MODE": "fast"}
        refused(jo.post("/v1/jobs", json=spec), 422, "invalid_request")
