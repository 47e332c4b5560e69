"""`trainport keys` and workers with keys."""

import json
import re

import pytest

from tests.cli.commands import call
from tests.support.cluster import (
    ENDLESS_JOB,
    Cluster,
    is_alive,
    ranks_of,
    titles_and_environments,
    wait_until,
)


def test_revoking_the_last_key_does_not_reopen_the_service(tmp_path, refused):
    data = ["--data-dir", tmp_path / "service"]
    for_the_service = {"TRAINPORT_ALLOW_CODE": "1"}
    made = call("keys", "create", "ivy", "--max-devices", 2, *data, env=for_the_service)
    assert re.fullmatch(r"tpk_[0-9a-f]{64}\n", made.stdout)
    call("keys", "revoke", "--all-of", "ivy", *data)
    (listed,) = json.loads(call("keys", "list", "--json", *data).stdout)
    assert listed["id"] in made.stderr
    assert (listed["role"], listed["allow_code"], listed["max_devices"]) == ("user", False, 2)

    with Cluster(tmp_path) as cluster, cluster.client(made.stdout.strip()) as ivy:
        refused(cluster.http.get("/v1/jobs"), 401, "missing_key")
        refused(ivy.get("/v1/jobs"), 401, "revoked_key")


def test_a_worker_whose_key_is_revoked_ends_its_ranks_and_exits(tmp_path):
    with Cluster(tmp_path, keys=True, lease_seconds=2) as cluster:
        key = cluster.new_key("machines", "worker")
        worker = cluster.add_worker(api_key=key)
        job_id = cluster.submit(ENDLESS_JOB)
        wait_until(lambda: cluster.job(job_id)["progress"]["step"], "the first steps")
        (rank,) = ranks_of(worker)
        assert b"tpk_" not in titles_and_environments(worker.process.pid)

        cluster.revoke(key)
        assert worker.process.wait(60) == 2
        assert not is_alive(rank)
        assert re.search("has been revoked.*--role worker", worker.output().splitlines()[-1])
        assert not re.search("tpk_|Traceback", worker.output())
        wait_until(lambda: cluster.job(job_id)["status"] == "queued", "the job to be queued again")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["worker", "--api-key", "two hidden words"], "--api-key"),
        (["worker", "--url", "ftp://me:hidden@localhost"], "--url"),
        (["keys", "create", "no spaces"], "OWNER must be"),
        (["keys", "revoke", "tpk_hidden"], "no such key"),
    ],
)
def test_bad_input_is_named_and_no_secret_is_repeated(tmp_path, arguments, advice):
    result = call(*arguments, "--data-dir", tmp_path, expect=2)
    assert advice in result.stderr
    assert "hidden" not in result.stderr
    assert result.stdout == ""
