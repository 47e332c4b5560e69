"""`trainport keys` and workers with keys."""

import json
import re
import socket
from pathlib import Path

import pytest

from tests.cli.commands import call, started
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


def test_me_shows_the_owners_quota_and_no_right_to_code_that_the_service_denies(team):
    team.new_key("jo", max_devices=3)
    calling = {"TRAINPORT_URL": team.url, "TRAINPORT_API_KEY": team.new_key("jo", allow_code=True)}
    shown = json.loads(call("me", "--json", env=calling).stdout)
    assert shown == {"owner": "jo", "role": "user", "allow_code": False, "max_devices": 3}
    assert call("me", env=calling).stdout.split()[-4:] == ["jo", "user", "no", "3"]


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
    "arguments",
    [
        "jobs --api-key hidden --url http://127.0.0.1:{port}",
        "jobs --api-key=hidden --url=http://me:hidden@127.0.0.1:{port}",
        "keys revoke tpk_hidden --database-url postgresql://127.0.0.1:{port}/lab?password=hidden",
        "up --port 0 --database-url=postgresql://me:hidden@127.0.0.1:{port}/lab",
    ],
    ids=["jobs", "jobs with =", "keys", "up"],  # The id is in the commands' environment.
)
def test_a_secret_in_a_flag_leaves_the_process_title(tmp_path, arguments):
    """Each command is caught as it calls a server that never answers."""
    if "postgresql" in arguments:
        pytest.importorskip("psycopg")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        words = arguments.format(port=silent.getsockname()[1]).split()
        variables = {"TRAINPORT_DATA_DIR": str(tmp_path)}
        with started(*words, log=tmp_path / "log", env=variables) as process, silent.accept()[0]:
            title = Path(f"/proc/{process.pid}/cmdline").read_bytes()
            assert f"trainport\0{words[0]}\0".encode() in title
            assert b"hidden" not in title
            if words[0] == "up":  # Here users' code runs as the service's account.
                assert b"hidden" not in titles_and_environments(process.pid)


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
    assert not (tmp_path / "service.db").exists()
