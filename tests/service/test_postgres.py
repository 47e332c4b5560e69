"""What PostgreSQL does otherwise than SQLite makes no difference to users."""

import re
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from sqlmodel import func, select

from tests.service.bench import LEASE_SECONDS, Bench
from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, log, offer, started
from tests.support.postgres import PASSWORD
from trainport.settings import ServiceSettings
from trainport_service.database import opening as database
from trainport_service.database.backends import DatabaseAway
from trainport_service.database.opening import open_database
from trainport_service.database.store import Store
from trainport_service.errors import CannotStart
from trainport_service.tables import JobRow

pytestmark = pytest.mark.usefixtures("on_postgres")


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory, on_postgres):
    with Service(tmp_path_factory.mktemp("postgres"), lease_seconds=600) as running:
        yield running


def refusal(folder, url):
    settings = ServiceSettings(data_dir=folder, database_url=url)
    with pytest.raises(CannotStart) as caught, open_database(settings):
        pass
    assert PASSWORD not in str(caught.value)
    return str(caught.value)


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def cut_connections(url):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    execute(url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")


def test_a_database_that_cannot_be_used_is_refused_without_its_password(
    postgres, tmp_path, monkeypatch
):
    url = postgres.url()
    assert "does not exist" in refusal(tmp_path, postgres.url("absent"))
    assert "authentication failed" in refusal(tmp_path, url.replace(PASSWORD, PASSWORD + "x"))
    assert "colour" in refusal(tmp_path, url + "?colour=red")
    latin = postgres.url_for(tmp_path, "ENCODING LATIN1 TEMPLATE template0")
    assert "LATIN1" in refusal(tmp_path, latin.replace("postgresql:", "postgres:"))
    monkeypatch.setattr(database, "find_spec", lambda _: None)
    assert "trainport[postgres]" in refusal(tmp_path, url)


def test_a_service_that_lost_its_lock_to_another_writes_nothing_until_it_is_free(
    postgres, tmp_path
):
    url = postgres.url_for(tmp_path)
    with Bench(tmp_path) as first:
        assert "another service" in refusal(tmp_path / "second", url)
        cut_connections(url)
        with Bench(tmp_path / "second", database_url=url) as second:
            second.submit()
            for use in (first.submit, first.store.check_database, first.submit, first.jobs):
                with pytest.raises(DatabaseAway):
                    use()
            assert "another service" in first.store.outage
        first.store.check_database()
        assert first.store.write(lambda change: change.queued_jobs) == len(first.jobs()) == 1


def test_no_lease_lapses_for_the_time_that_the_database_was_away(postgres, tmp_path):
    with Bench(tmp_path) as bench:
        job_id = bench.submit()
        bench.sync(offer())
        bench.wait(LEASE_SECONDS - 1)
        cut_connections(postgres.url_for(tmp_path))
        with pytest.raises(DatabaseAway):
            bench.wait(1)
        bench.store.check_database()
        bench.wait(LEASE_SECONDS - 1)
        assert bench.job(job_id).status == "running"


def test_a_reader_sees_one_snapshot(tmp_path):
    def count_around_a_write(session):
        before = session.exec(select(func.count(JobRow.id))).one()
        bench.submit()
        return before, session.exec(select(func.count(JobRow.id))).one()

    with Bench(tmp_path) as bench:
        assert bench.store.read(count_around_a_write) == (0, 0)
        assert len(bench.jobs()) == 1


def test_the_right_database_with_the_wrong_folder_is_refused(postgres, tmp_path):
    with Bench(tmp_path) as bench:
        bench.submit()
        bench.checkpoint(bench.sync(offer()).run[0], step=1)
    with Bench(tmp_path):
        pass
    settings = ServiceSettings(data_dir=tmp_path, database_url=postgres.url_for(tmp_path))
    with open_database(settings) as opened, pytest.raises(CannotStart, match="--data-dir that"):
        Store(opened, tmp_path / "elsewhere", LEASE_SECONDS, bench.clock, print)
    assert not (tmp_path / "elsewhere").exists()


def test_order_integers_and_times_are_as_in_sqlite(service):
    worker = service.fake()
    job_id = service.submit(TINY_JOB)
    assignment = worker.take()
    names = ["B", "a-z", "a.b", "a_c", "aa"]
    for name in reversed(names):
        worker.put_artifact(assignment, name).raise_for_status()
    path = f"/v1/jobs/{job_id}/artifacts"
    assert [item["name"] for item in service.get(path)["data"]] == names
    assert [item["name"] for item in service.get(path, after="a-z")["data"]] == names[2:]

    worker.report(assignment, started(), epoch(2**40, loss=0.1234567890123456))
    assert service.job(job_id)["losses"][0] == {
        "epoch": 2**40,
        "loss": 0.1234567890123456,
        "val_loss": None,
    }
    created_at = service.job(job_id)["created_at"]
    assert created_at.endswith("Z")
    assert abs(datetime.fromisoformat(created_at) - datetime.now(UTC)) < timedelta(minutes=10)


def test_text_that_postgres_cannot_hold_is_no_fault(service, refused):
    for odd in ("%00", "%ED%A0%80"):
        for path in ("jobs/{}", "jobs/{}/events", "datasets/{}", "files/{}"):
            refused(service.http.get(f"/v1/{path.format(odd)}"), 404, "not_found")
        refused(service.http.post(f"/v1/jobs/{odd}/cancel"), 404, "not_found")
    worker = service.fake()
    job_id = service.submit(TINY_JOB)
    for query in ("jobs?owner=%00", "jobs?tag=%ED%A0%80", f"jobs/{job_id}/artifacts?after=%00"):
        assert service.http.get(f"/v1/{query}").status_code in (200, 422)
    assert service.upload(b"x", filename="a\0b", to="/v1/files").status_code < 500
    assignment = worker.take()
    worker.report(assignment, log("a\0b"))
    worker.exit(assignment, reason="c\0d")
    assert service.job(job_id)["status_reason"] == "c\ufffdd"


def test_a_full_disk_is_said_to_be_one(service, postgres, refused):
    url = postgres.url_for(service.folder)
    execute(
        url,
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE disk_full; END $$; "
        "CREATE TRIGGER no_room BEFORE INSERT ON files EXECUTE FUNCTION no_room()",
    )
    refused(service.upload(b"weights", to="/v1/files"), 507, "disk_full")
    assert service.files() == []
    execute(url, "DROP FUNCTION no_room CASCADE")
    assert service.upload(b"weights", to="/v1/files").status_code == 201


def test_a_crash_of_the_server_gives_503_and_then_all_goes_on(service, postgres, refused):
    worker = service.fake()
    job_id = service.submit(TINY_JOB)
    assignment = worker.take()
    postgres.stop("immediate")
    try:
        for reply in (
            service.http.post("/v1/jobs", json=TINY_JOB),
            service.http.get("/healthz"),
            worker.call_sync(),
            service.upload(b"weights", to="/v1/files"),
        ):
            refused(reply, 503, "database_unavailable")
    finally:
        postgres.start()
    wait_until(lambda: service.http.get("/healthz").is_success, "the database")
    worker.exit(assignment)
    assert [
        (job["id"], job["status"], job["attempt"]) for job in service.get("/v1/jobs")["data"]
    ] == [(job_id, "succeeded", 1)]
    assert re.search("answering 503.*is back", service.service.output(), re.DOTALL)
    assert PASSWORD not in service.service.output()
    assert "another service" in refusal(service.data_dir, postgres.url_for(service.folder))
