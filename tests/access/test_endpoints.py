"""Whose an endpoint is, and whose device it holds."""

import pytest

from tests.access.conftest import Team
from tests.access.test_code import CODE_JOB
from tests.service.samples import ARRAY_METADATA
from tests.support.cluster import TINY_JOB, wait_until

PATH = "/v1/endpoints/spam"


@pytest.fixture
def worker(team):
    worker = team.fake(devices=3)
    worker.link()
    return worker


def test_only_a_jobs_owner_or_an_admin_can_put_it_behind_an_endpoint(team, worker, refused):
    jo, kim = team.member("jo"), team.member("kim")
    body = {"job": team.trained(worker, ARRAY_METADATA, by=jo)}
    refused(kim.put(PATH, json=body), 403, "not_owner")
    assert jo.put(PATH, json=body).json()["owner"] == "jo"
    theirs = {"job": team.trained(worker, ARRAY_METADATA, by=kim)}
    refused(kim.put(PATH, json=theirs), 403, "not_owner")
    assert team.call("PUT", PATH, json=theirs).json()["owner"] == "jo"
    assert jo.post(f"{PATH}/rollback").json()["version"] == 1


def test_its_device_counts_in_the_owners_quota(team, worker):
    lea = team.member("lea", max_devices=1)
    body = {"job": team.trained(worker, ARRAY_METADATA, by=lea), "devices": 1}
    assert lea.put(PATH, json=body).json()["status"] == "ready"
    job_id = lea.post("/v1/jobs", json=TINY_JOB).json()["id"]
    assert "quota of 1 device: 1 in use" in team.job(job_id)["status_reason"]
    second = lea.put(f"{PATH}-2", json=body)
    shown = wait_until(lambda: lea.get(f"{PATH}-2").json()["status_reason"], "its reason")
    assert (second.status_code, "quota of 1 device" in shown) == (201, True)
    lea.delete(PATH)
    wait_until(lambda: lea.get(f"{PATH}-2").json()["status"] == "ready", "the device")
    lea.delete(f"{PATH}-2")
    assert worker.take().job_id == job_id


def test_a_users_code_is_served_only_while_the_service_allows_it(tmp_path, refused):
    with Team(tmp_path, allow_code=True) as team:
        worker = team.fake(allows_code=True)
        worker.link()
        body = {"job": team.trained(worker, ARRAY_METADATA, CODE_JOB), "idle_seconds": None}
        team.call("PUT", PATH, json=body)
        team.service.stop()
        team.service.settings["allow_code"] = False
        team.start_service()
        assert team.get(PATH)["status"] == "failed"
        for reply in (
            team.http.put(PATH, json=body),
            team.http.post(f"{PATH}/rollback", json={"version": 1}),
            team.http.post(f"{PATH}/predict", json={"inputs": [[0, 1]]}),
        ):
            refused(reply, 403, "code_not_allowed")
