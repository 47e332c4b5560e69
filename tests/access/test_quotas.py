"""The limit that keys put on their owner's devices."""

from tests.cli.commands import call
from tests.support.cluster import TINY_JOB, on, wait_until


def test_a_job_that_can_never_fit_its_quota_is_refused(team, refused):
    gail = team.member("gail", max_devices=2)
    for field, value in {"devices": 3, "device_ids": [0, 1, 2], "nodes": 3}.items():
        reply = gail.post("/v1/jobs?dry_run=true", json=TINY_JOB | {"parallel": {field: value}})
        (error,) = refused(reply, 422, "invalid_request")["errors"]
        assert error["field"] == f"parallel.{field}"
        assert "--max-devices" in error["message"]
    assert gail.post("/v1/jobs", json=TINY_JOB | on("ddp", "all")).status_code == 201
    job_id = gail.post("/v1/jobs", json=TINY_JOB | on("ddp", 2)).json()["id"]
    gail.post(f"/v1/jobs/{job_id}/pause")
    refused(gail.post(f"/v1/jobs/{job_id}/resume", json=on("ddp", 3)), 422, "invalid_request")


def test_the_newest_limit_among_an_owners_keys_counts_and_takes_effect_at_once(team):
    team.fake(devices=4)
    limited = team.member("hana", max_devices=1)
    unlimited = team.member("hana")
    jobs = [unlimited.post("/v1/jobs", json=TINY_JOB).json()["id"] for _ in range(4)]

    def running():
        return [team.job(job_id)["status"] for job_id in jobs].count("running")

    assert running() == 1
    raised = team.new_key("hana", max_devices=2)
    wait_until(lambda: running() == 2, "a second job")
    team.revoke(raised)
    team.revoke(limited.key)
    wait_until(lambda: running() == 4, "the limit to be lifted")


def test_a_replaced_key_hands_on_its_quota_unless_that_is_lifted(team):
    def replace(old, *flags):
        place = ["--data-dir", team.data_dir]
        new = call("keys", "create", "ines", *flags, *place, env=on_its_database).stdout.strip()
        team.revoke(old)
        return new, team.calling_with(new).get("/v1/me").json()["max_devices"]

    on_its_database = {"TRAINPORT_DATABASE_URL": team.service.settings.get("database_url", "")}
    key, quota = replace(team.new_key("ines", max_devices=2))
    assert quota == 2
    assert replace(key, "--no-quota")[1] is None
