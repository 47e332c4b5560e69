"""Starting, dying, freezing and running out of disk."""

import signal
import socket
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from tests.cli.commands import run
from tests.support.cluster import TINY_JOB, Program
from tests.support.fake_worker import epoch
from trainport.protocol import SyncReply


def refusal(folder, **settings):
    settings = {"data_dir": folder / "data", "port": 0} | settings
    program = Program("service", folder / "refused.log", settings)
    try:
        assert program.process.wait(60) == 2
    finally:
        program.kill()
    (line,) = program.output().splitlines()
    return line


def test_no_new_database_is_made_beside_the_files_of_another(tmp_path):
    """As when the --database-url is forgotten."""
    (tmp_path / "data" / "files" / "0a1b2c3d").mkdir(parents=True)
    for command in (["keys", "list"], ["keys", "create", "ada"]):
        assert "--database-url" in run(*command, "--data-dir", tmp_path / "data", expect=2).stderr
    assert "--database-url" in refusal(tmp_path)


def test_a_file_systems_own_folder_is_not_taken_for_anothers_files(tmp_path):
    (tmp_path / "files" / "lost+found").mkdir(parents=True)
    assert run("keys", "create", "ada", "--data-dir", tmp_path).stdout.startswith("tpk_")


def test_a_second_service_on_one_database_is_refused(service, tmp_path):
    assert "Another service" in refusal(tmp_path, data_dir=service.data_dir)
    assert service.job(service.submit(TINY_JOB))["status"] == "queued"


def test_a_taken_port_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken" in refusal(tmp_path, port=port)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"host": "0.0.0.0"}, "trainport keys create"),
        ({"lease_seconds": "soon"}, "--lease-seconds"),
    ],
)
def test_bad_settings_are_refused_in_one_line(tmp_path, settings, advice):
    assert advice in refusal(tmp_path, **settings)


def test_after_sigkill_nothing_acknowledged_is_lost_and_leases_begin_anew(own_service):
    service = own_service(lease_seconds=2)
    worker, job_id = service.fake(devices=1), service.submit(TINY_JOB)
    assignment = worker.take()
    worker.report(assignment, epoch(1))
    worker.put_checkpoint(assignment, 1)
    waiting = service.job(service.submit(TINY_JOB))
    (stored,) = service.files()
    service.service.kill()
    for leftover in (".half.partial", "unrecorded"):
        stored.with_name(leftover).write_bytes(b"left by a crash")
    time.sleep(2)  # The lease's whole term passes.

    service.start_service()
    assert worker.sync() == SyncReply()
    assert service.job(waiting["id"]) == waiting
    assert service.files() == [stored]
    assert worker.call_reports(assignment, [epoch(1), epoch(2)], first=0).status_code == 204
    kinds = [event["type"] for event in service.events(job_id)[2:]]
    assert kinds == ["epoch", "checkpoint", "epoch"]

    service.service.process.send_signal(signal.SIGSTOP)
    time.sleep(2.2)
    service.service.process.send_signal(signal.SIGCONT)
    assert service.get(f"/v1/jobs/{job_id}/events", after=5, wait=0.4)["data"] == []

    service.service.wait_for_output("worker fake is offline")
    service.service.process.send_signal(signal.SIGINT)
    assert service.service.process.wait(30) == 0


def test_a_full_disk_gives_507_damages_nothing_and_only_delays_lease_expiry(own_service, refused):
    service = own_service(lease_seconds=2)
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    worker.put_checkpoint(assignment, 1)
    before = service.job(job_id)
    # The journal is already past this size, so nothing more can be committed. The log is not.
    process = psutil.Process(service.service.process.pid)
    unlimited = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (50_000, unlimited[1]))
    for reply in (
        service.http.post("/v1/jobs", json=TINY_JOB),
        worker.call_reports(assignment, [epoch(1)]),
        worker.put_checkpoint(assignment, 2, b"fits, but cannot be recorded"),
        worker.put_checkpoint(assignment, 1, bytes(3_000_000)),
    ):
        refused(reply, 507, "disk_full")
    service.service.wait_for_output("the disk is full")
    assert service.get("/v1/jobs")["data"] == [before]
    assert [path.read_bytes() for path in service.files()] == [b"state"]

    process.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    service.service.wait_for_output("worker fake is offline")
    assert [event["id"] for event in service.events(job_id)] == [1, 2, 3, 4]
    assert worker.take().checkpoints[0].step == 1
    assert "Traceback" not in service.service.output()
    with closing(sqlite3.connect(service.data_dir / "service.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
