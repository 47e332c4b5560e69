"""`trainport keys` beside a running `trainport up`, and workers with keys."""

import json
import re
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.cli.commands import run, started
from tests.support.cluster import ENDLESS_JOB, TINY_JOB, Cluster, is_alive, ranks_of, wait_until
from trainport import Client
from trainport.keys import new_secret


def visible_to_the_account(process):
    shown = b""
    for member in [process, *process.children(recursive=True)]:
        for name in ("cmdline", "environ"):
            with suppress(OSError):
                shown += Path(f"/proc/{member.pid}/{name}").read_bytes()
    return shown


def test_the_first_key_closes_a_running_up_for_good_and_its_worker_goes_on(tmp_path, refused):
    data = ["--data-dir", tmp_path / "data"]
    flags = [*data, "--port", 0, "--cpu-devices", 2]
    users_own = {"TRAINPORT_API_KEY": new_secret()}
    with started("up", *flags, log=tmp_path / "up.log", env=users_own) as up:
        url = re.search(r"API: +(\S+)", up.says("/docs"))[1]
        with Client(url) as client:
            earlier = client.submit(TINY_JOB).id

        made = run(
            "keys", "create", "ivy", "--max-devices", 2, *data, env={"TRAINPORT_ALLOW_CODE": "1"}
        )
        assert re.fullmatch(r"tpk_[0-9a-f]{64}\n", made.stdout)
        key = made.stdout.strip()
        with Client(url, api_key=key) as client:
            assert client.wait(client.submit(TINY_JOB).id).status == "succeeded"
            assert client.job(earlier).owner == "local"
        refused(httpx.get(f"{url}/v1/jobs", trust_env=False), 401, "missing_key")
        shown = visible_to_the_account(psutil.Process(up.pid))
        assert b"worker" in shown
        assert b"tpk_" not in shown

        run("keys", "revoke", "--all-of", "ivy", *data)
        (listed,) = json.loads(run("keys", "list", "--json", *data).stdout)
        assert listed["id"] in made.stderr
        assert (listed["role"], listed["allow_code"], listed["max_devices"]) == ("user", False, 2)
        assert listed["revoked_at"]
        up.terminate()
        assert up.wait() == 0
        assert "tpk_" not in up.says("")

    with Cluster(tmp_path, data_dir=tmp_path / "data") as again, again.client(key) as ivy:
        refused(again.http.get("/v1/jobs"), 401, "missing_key")
        refused(ivy.get("/v1/jobs"), 401, "revoked_key")


def test_a_worker_whose_key_is_revoked_ends_its_ranks_and_exits(tmp_path):
    with Cluster(tmp_path, keys=True, lease_seconds=3) as cluster:
        key = cluster.new_key("machines", "worker")
        worker = cluster.add_worker(api_key=key)
        job_id = cluster.submit(ENDLESS_JOB)
        wait_until(lambda: cluster.job(job_id)["progress"]["step"], "the first steps")
        (rank,) = ranks_of(worker)
        assert b"tpk_" not in visible_to_the_account(psutil.Process(worker.process.pid))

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
    result = run(*arguments, "--data-dir", tmp_path, expect=2)
    assert advice in result.stderr
    assert "hidden" not in result.stderr
    assert result.stdout == ""
