"""Backups are whole and consistent, and restores overwrite nothing."""

import hashlib
import json
import secrets
import shutil
import threading
from itertools import count

import pytest
from safetensors.numpy import load

from tests.cli.commands import run
from tests.service.bench import Bench
from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, exited, log, offer, point, started
from trainport.settings import ServiceSettings
from trainport_service import queue
from trainport_service.cluster import reports
from trainport_service.database import opening as database
from trainport_service.errors import CannotStart
from trainport_service.jobs import steps
from trainport_service.storage import Upload
from trainport_service.upkeep import backup, backup_hold
from trainport_service.upkeep.backup import back_up
from trainport_service.upkeep.restore import restore

WORKER = offer(boot=1)
JOB = {
    "model": {"name": "mlp", "hidden": [16], "dropout": 0.2},
    "dataset": {"name": "synthetic", "samples": 100, "classes": 3},
    "parallel": {"workers": ["worker"]},
    "batch_size": 16,
    "epochs": 30,
    "deterministic": True,
    "checkpoint_every_seconds": 0.1,
    "max_attempts": 1,
    "seed": 1,
}


def at(folder, url=None):
    return ServiceSettings(data_dir=folder, database_url=url)


def stored(bench, content):
    upload = Upload(secrets.token_hex(16), hashlib.sha256(content).hexdigest(), len(content))
    bench.store.storage.path(upload.file_id).write_bytes(content)
    return upload


def contents_of(data_dir):
    return sorted(path.read_bytes() for path in data_dir.glob("files/*/*"))


@pytest.fixture
def bench(tmp_path):
    """With a job that has succeeded."""
    with Bench(tmp_path / "live", database_url=None) as bench:
        bench.job_id = bench.submit(name="größe", tags=["a"])
        (assignment,) = bench.sync(WORKER).run
        bench.report(assignment, started(), epoch(1, 0.1, 1 / 3), log("line\u2028\r\n"))
        bench.report(assignment, point(1, None), point(2**40, 0.1, 1 / 7, val_mae=2))
        bench.store.write(reports.take_artifact, assignment.id, stored(bench, b"weights"), "w")
        bench.report(assignment, exited("succeeded"))
        yield bench


@pytest.fixture
def saved(bench, tmp_path):
    back_up(at(bench.folder), tmp_path / "backup")
    return tmp_path / "backup"


def test_a_backup_under_load_restores_and_a_real_worker_resumes(tmp_path, meanwhile):
    def churn(service, worker, stop):
        for number in count():
            job_id = service.submit(TINY_JOB | {"parallel": {"workers": ["fake"]}})
            assignment = worker.take()
            for step in range(4):
                worker.put_checkpoint(assignment, step, secrets.token_bytes(50_000))
            worker.put_artifact(assignment, "model.safetensors", job_id.encode())
            worker.exit(assignment)
            if number % 2:
                service.call("DELETE", f"/v1/jobs/{job_id}")
            if number and stop.is_set():
                return

    with Service(tmp_path, database_url="", lease_seconds=600) as service:
        service.add_worker(cpu_devices=1)
        calm = service.run(JOB)["id"]
        job_id = service.submit(JOB | {"tags": ["spy:dawdle"]})
        wait_until(lambda: service.job(job_id)["checkpoint"], "a checkpoint")
        stop = threading.Event()
        load_on_it = meanwhile(churn, service, service.fake(), stop)
        try:
            wait_until(lambda: service.get("/v1/jobs", limit=4)["has_more"], "some load")
            back_up(at(service.data_dir), tmp_path / "backup")
        finally:
            stop.set()
        load_on_it.result()
        step = service.job(job_id)["progress"]["step"]
        wait_until(lambda: service.job(job_id)["progress"]["step"] > step, "training to go on")
        service.service.kill()
        shutil.rmtree(service.data_dir)

        assert run("restore", tmp_path / "backup", "--data-dir", service.data_dir).stderr == ""
        service.start_service()
        job = service.wait(job_id)
        assert [attempt["end_reason"] for attempt in job["attempts"]] == [
            "worker_stopped",
            "succeeded",
        ]
        assert [warning["code"] for warning in job["warnings"]] == ["restored"]
        assert [record["epoch"] for record in service.metrics(job_id)] == [*range(1, 31)]
        assert sum(event["type"] == "epoch" for event in service.events(job_id)) < 60
        weights = service.artifact(job_id, "last.safetensors")
        assert load(weights)
        assert weights == service.artifact(calm, "last.safetensors")
        finished = service.get("/v1/jobs", status="succeeded", limit=1000)["data"]
        assert len(finished) > 2
        for other in finished:
            artifacts = service.get(f"/v1/jobs/{other['id']}/artifacts")["data"]
            assert artifacts
            for artifact in artifacts:
                content = service.artifact(other["id"], artifact["name"])
                assert hashlib.sha256(content).hexdigest() == artifact["sha256"]
        assert "missing" not in service.service.output()


def test_a_job_deleted_during_the_copy_is_whole_in_the_backup(bench, tmp_path, monkeypatch):
    def delete_and_copy(*arguments):
        bench.store.write(queue.delete, bench.job_id)
        bench.restart()
        return copy_files(*arguments)

    copy_files = backup._copy_files
    monkeypatch.setattr(backup, "_copy_files", delete_and_copy)
    back_up(at(bench.folder), tmp_path / "backup")
    bench.store.storage.remove_held()
    assert contents_of(bench.folder) == []
    restore(at(tmp_path / "new"), tmp_path / "backup")
    assert contents_of(tmp_path / "new") == [b"weights"]


def test_a_backup_holds_no_file_that_came_after_its_snapshot(bench, tmp_path):
    def is_removed():
        bench.store.storage.remove([file_id := stored(bench, b"new").file_id])
        return not bench.store.storage.path(file_id).exists()

    with backup_hold.hold(bench.folder) as snapshot_is_taken:
        assert not is_removed()
        snapshot_is_taken()
        wait_until(is_removed, "a file to be newer than the snapshot", timeout=5)
        with pytest.raises(CannotStart, match="Another backup"):
            back_up(at(bench.folder), tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


def test_a_backup_moves_everything_to_postgres_and_back(bench, saved, postgres, tmp_path):
    there = at(tmp_path / "there", postgres.url_for(tmp_path))
    restore(there, saved)
    with Bench(there.data_dir, database_url=there.database_url) as moved:
        assert moved.jobs() == bench.jobs()
        back_up(there, tmp_path / "second")
    with pytest.raises(CannotStart, match=r"database .* is not empty"):
        restore(at(tmp_path / "again", there.database_url), saved)
    with pytest.raises(CannotStart, match="are not there"):
        back_up(at(saved, there.database_url), tmp_path / "third")
    restore(at(tmp_path / "back"), tmp_path / "second")
    with Bench(tmp_path / "back", database_url=None) as back:
        assert (back.jobs(), contents_of(back.folder)) == (bench.jobs(), [b"weights"])
        here, there = (each.store.read(steps.read, bench.job_id, 0, 9) for each in (bench, back))
        assert (len(there.data), there) == (2, here)


def test_a_later_release_backs_up_and_restores_an_older_schema(bench, tmp_path, monkeypatch):
    later = shutil.copytree(database._MIGRATIONS, tmp_path / "migrations")
    (later / "versions" / "v9999.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9999', '{database.newest_schema()}'\n"
        "def upgrade():\n    op.execute(\"UPDATE jobs SET owner = 'migrated'\")\n"
    )
    with monkeypatch.context() as patch:
        patch.setattr(database, "_MIGRATIONS", later)
        back_up(at(bench.folder), tmp_path / "old")
        restore(at(tmp_path / "new"), tmp_path / "old")
        with Bench(tmp_path / "new", database_url=None) as new:
            assert [job.owner for job in (*bench.jobs(), *new.jobs())] == ["local", "migrated"]
        assert contents_of(new.folder) == [b"weights"]
        back_up(at(new.folder), tmp_path / "newer")
    with pytest.raises(CannotStart, match="newer release"):
        restore(at(tmp_path / "older"), tmp_path / "newer")


@pytest.mark.parametrize("part", ["backup.json", "tables/jobs.gz", "files/*"])
def test_a_damaged_or_unfinished_backup_restores_nothing(saved, tmp_path, part):
    (path,) = saved.glob(part)
    for harm in (lambda: path.write_bytes(b"?" + path.read_bytes()[1:]), path.unlink):
        harm()
        with pytest.raises(CannotStart, match=r"damaged|never finished"):
            restore(at(tmp_path / "new"), saved)
        assert not (tmp_path / "new").exists()


def test_a_backup_cannot_name_a_path_outside_the_data_folder(saved, tmp_path):
    contents = json.loads((saved / "backup.json").read_text())
    (saved / "backup.json").write_text(json.dumps(contents | {"installation": "../../out"}))
    with pytest.raises(CannotStart, match="damaged"):
        restore(at(tmp_path / "new"), saved)


def test_nothing_is_overwritten_and_half_a_restore_is_not_served(bench, saved, tmp_path):
    with pytest.raises(CannotStart, match="not empty"):
        restore(at(bench.folder), saved)
    with pytest.raises(CannotStart, match="not empty"):
        back_up(at(bench.folder), saved)
    with pytest.raises(CannotStart, match="no database"):
        back_up(at(tmp_path / "mistyped"), tmp_path / "other")
    assert contents_of(bench.folder) == [b"weights"]
    restore(at(tmp_path / "new"), saved)
    (tmp_path / "new" / database.RESTORING).touch()
    with pytest.raises(CannotStart, match="has not finished"):
        Bench(tmp_path / "new")


def test_the_command_keeps_its_backup_private_and_names_lost_files(bench, tmp_path):
    (path,) = bench.folder.glob("files/*/*")
    path.unlink()
    result = run("backup", tmp_path / "backup", "--data-dir", bench.folder)
    assert "before the backup (1)" in result.stderr
    made = [tmp_path / "backup", *(tmp_path / "backup").rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in made} == {0}
