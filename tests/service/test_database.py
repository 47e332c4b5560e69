"""The schema, and which databases the service takes."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm.exc import StaleDataError

from tests.service.bench import Bench
from trainport.settings import ServiceSettings
from trainport_service import queue
from trainport_service.database.opening import connect, open_database, visit_database
from trainport_service.errors import CannotStart
from trainport_service.tables import JobRow, Row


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


def test_a_visitor_shuts_no_service_out_and_upgrades_nothing(place, monkeypatch):
    settings = ServiceSettings(**place())
    with visit_database(settings) as early, open_database(settings), visit_database(settings):
        assert "jobs" in inspect(early.reader).get_table_names()
    monkeypatch.setattr("trainport_service.database.opening.newest_schema", lambda: "9999")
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


def test_another_database_on_the_same_folder_sweeps_no_files_of_the_first(tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    with Bench(tmp_path / "elsewhere", database_url=other):
        pass
    with Bench(tmp_path):
        (folder,) = (tmp_path / "files").iterdir()
        (folder / "weights").touch()
    with Bench(tmp_path, database_url=other):
        assert (folder / "weights").exists()
