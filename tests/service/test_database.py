"""The schema, and which databases the service takes."""

import json
import shutil
import tarfile

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import delete, inspect, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm.exc import StaleDataError

from tests.contracts.record import RELEASES
from tests.contracts.test_releases import assert_holds
from tests.service.bench import Bench
from trainport.settings import ServiceSettings
from trainport_service import queue
from trainport_service.data import uploads
from trainport_service.database.opening import connect, migrate, open_database, visit_database
from trainport_service.errors import CannotStart
from trainport_service.tables import InstallationRow, JobRow, Row
from trainport_service.upkeep import rows
from trainport_service.upkeep.backup import back_up
from trainport_service.upkeep.restore import restore


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Gives the settings for a database of each kind."""
    server = request.param == "postgres" and request.getfixturevalue("postgres")
    return lambda name="service": {
        "data_dir": tmp_path / name,
        "database_url": server.url_for(tmp_path / name) if server else None,
    }


@pytest.fixture
def bench(place):
    with Bench(place()["data_dir"], database_url=place()["database_url"]) as opened:
        yield opened


def constraints(engine):
    """What Alembic's comparison leaves out."""
    found = inspect(engine)
    return {
        table: [
            found.get_pk_constraint(table),
            sorted(map(repr, found.get_check_constraints(table))),
            sorted(map(repr, found.get_foreign_keys(table))),
        ]
        for table in Row.metadata.tables
    }


def test_the_migrations_make_the_schema_of_the_models(place, tmp_path):
    with open_database(ServiceSettings(**place())) as database:
        migrated = constraints(database.reader)
        with database.writer.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
    with connect(ServiceSettings(**place("modelled")), alone=True) as modelled:
        Row.metadata.create_all(modelled.writer)
        assert migrated == constraints(modelled.reader)


def test_sqlite_is_durable_and_private(tmp_path):
    with open_database(ServiceSettings(data_dir=tmp_path)) as database:
        with database.writer.connect() as connection:
            pragmas = ("journal_mode", "synchronous", "foreign_keys")
            values = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in pragmas]
        assert values == ["wal", 2, 1]
        for name in ("service.db", "service.db-wal"):
            assert (tmp_path / name).stat().st_mode & 0o077 == 0


def test_an_ended_job_must_have_a_finish_time(bench):
    bench.submit()
    with pytest.raises(IntegrityError, match="finished_when_ended"):
        bench.store.write(
            lambda change: change.session.exec(update(JobRow).values(status="failed"))
        )


def test_a_change_of_status_applies_only_to_the_status_that_was_read(bench):
    def cancel_what_has_moved_on(change, job_id):
        job = queue.find(change, job_id)
        change.session.connection().execute(update(JobRow).values(status="paused"))
        queue.cancel(change, job.id)

    job_id = bench.submit()
    with pytest.raises(StaleDataError):
        bench.store.write(cancel_what_has_moved_on, job_id)
    assert bench.job(job_id).status == "queued"


def refusal(opener=open_database, **settings):
    with pytest.raises(CannotStart) as caught, opener(ServiceSettings(**settings)):
        pass
    return str(caught.value)


def test_a_visitor_shuts_no_service_out_and_upgrades_nothing_under_one(place, monkeypatch):
    settings = ServiceSettings(**place())
    with visit_database(settings) as early, open_database(settings), visit_database(settings):
        assert "jobs" in inspect(early.reader).get_table_names()
        monkeypatch.setattr("trainport_service.database.opening.newest_schema", lambda: "9999")
        monkeypatch.setattr("trainport_service.database.opening.migrate", pytest.fail)
        assert "older release" in refusal(visit_database, **place())


def test_a_database_from_a_newer_release_is_refused(place):
    with open_database(ServiceSettings(**place())) as database, database.writer.begin() as link:
        link.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert "newer release" in refusal(**place())
    assert "newer release" in refusal(visit_database, **place())


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database\n" * 20)
    assert "not a database" in refusal(database_url=f"sqlite:///{notes}")
    assert "cannot be opened" in refusal(data_dir=notes)
    assert notes.read_text() == "not a database\n" * 20


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("mysql://user:secret@localhost/db", "not supported"),
        ("postgresql://user:very@secret@localhost/db", "%40"),
        ("sqlite://", "plain file"),
        ("secret.db", "not a URL"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_never_shown(url, advice):
    message = refusal(database_url=url)
    assert advice in message
    assert "secret" not in message


def test_a_url_that_is_forgotten_at_the_first_start_is_noticed(tmp_path):
    with visit_database(ServiceSettings(data_dir=tmp_path, database_url=f"sqlite:///{tmp_path}/a")):
        pass
    for opener in (open_database, visit_database):
        assert "--database-url" in refusal(opener, data_dir=tmp_path)


def test_a_stray_database_is_named_and_never_passes_for_the_right_one(tmp_path):
    data, url = tmp_path / "data", f"sqlite:///{tmp_path}/right.db"
    with Bench(tmp_path / "elsewhere", database_url=url), Bench(data):
        (stray,), (right,) = (
            (place / "files").iterdir() for place in (data, tmp_path / "elsewhere")
        )
    assert str(stray) in refusal(data_dir=data, database_url=url)
    with visit_database(ServiceSettings(data_dir=data, database_url=url)):
        assert list((data / "files").iterdir()) == [stray]

    (data / "files" / right.name).mkdir()  # As release 0.1.0 went on.
    (stray / "weights").touch()
    with Bench(data, database_url=url):
        assert (stray / "weights").exists()
    for opener in (open_database, visit_database):
        assert right.name in refusal(opener, data_dir=data)
    with pytest.raises(CannotStart, match=right.name):
        back_up(ServiceSettings(data_dir=data), tmp_path / "backup")


def test_a_default_database_with_jobs_still_opens_beside_anothers_folder(tmp_path):
    with Bench(tmp_path) as bench:
        job_id = bench.submit()
    (tmp_path / "files" / "0a1b2c3d").mkdir()
    with Bench(tmp_path) as bench:
        assert bench.job(job_id).status == "queued"


@pytest.mark.parametrize("source", ["data folder", "backup"])
def test_the_first_releases_uploads_outlive_the_migrations(place, tmp_path, source):
    with tarfile.open(RELEASES / "0.1.0" / "data.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    settings = ServiceSettings(**place())
    if source == "backup":
        restore(settings, tmp_path / "old" / "backup")
    else:
        shutil.copytree(tmp_path / "old" / "service", settings.data_dir)
        if settings.database_url:  # The same rows, as that release would have had them there.
            with connect(settings, alone=True) as old, old.writer.begin() as connection:
                migrate(connection, "0001")
                connection.execute(delete(InstallationRow))
                for table in rows.tables_in(connection):
                    rows.load(connection, table, rows.path_of(tmp_path / "old/backup", table.name))
    replies = json.loads((RELEASES / "0.1.0" / "expected.json").read_text())["replies"]
    with Bench(settings.data_dir, database_url=settings.database_url) as bench:
        datasets = bench.store.read(uploads.datasets, None, 100)
        assert len(datasets) == 2
        for dataset in datasets:
            assert_holds(dataset.model_dump(mode="json"), replies[f"/v1/datasets/{dataset.id}"], "")
        sent = uploads.Sent("ada", "table", "key", "hash")
        first, _ = bench.store.write(uploads.add_dataset, sent, None)
        assert bench.store.write(uploads.add_dataset, sent, None) == (first, False)
