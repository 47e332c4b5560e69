"""The real store on a real database, with no server around it and a clock that tests move."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from tests.support.cluster import TINY_JOB
from trainport.defaults import resolve
from trainport.protocol import CheckpointPart, ReportBatch, SyncReply, SyncRequest
from trainport.settings import ServiceSettings
from trainport.spec import JobSpec
from trainport_service import queue
from trainport_service.cluster import reports, workers
from trainport_service.database.opening import open_database
from trainport_service.database.store import Store
from trainport_service.jobs import views
from trainport_service.storage import Upload
from trainport_service.tables import AssignmentRow

LEASE_SECONDS = 30


def database_url_for(folder):
    """None for SQLite. The fixture `on_postgres` replaces this."""


class FakeClock:
    seconds = 0
    wall_offset = 0

    def now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=self.seconds + self.wall_offset)

    def monotonic(self):
        return self.seconds


class Bench(ExitStack):
    def __init__(self, folder, **settings):
        super().__init__()
        self.folder, self.clock = folder, FakeClock()
        settings.setdefault("database_url", database_url_for(folder))
        self.database = self.enter_context(
            open_database(ServiceSettings(data_dir=folder, **settings))
        )
        # No test here cuts the power, and waiting for the disk is most of their time.
        if self.database.writer.name == "sqlite":
            with self.database.writer.connect() as connection:
                connection.connection.execute("PRAGMA synchronous = OFF")
        self.restart()

    def restart(self):
        self.store = Store(self.database, self.folder, LEASE_SECONDS, self.clock, lambda _: None)
        self.store.run_pass()

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock.seconds += 1
            if self.store.is_pass_due():
                self.store.run_pass()

    def submit(self, owner="local", **fields):
        spec = JobSpec.model_validate(TINY_JOB | fields)
        return self.store.write(queue.submit, owner, spec, resolve(spec, drawn_seed=0))

    def job(self, job_id):
        return self.store.read(views.job, self.store.outlook, job_id)

    def jobs(self, limit=1000, **filters):
        filters = dict.fromkeys(("status", "owner", "tag", "after")) | filters
        return self.store.read(views.jobs, self.store.outlook, limit=limit, **filters).data

    def sync(self, offer, **fields):
        request = SyncRequest(worker=offer, **fields)
        worker_id = self.store.write(workers.check_in, self.store.leases, request)
        return self.store.read(workers.orders, worker_id, request) or SyncReply()

    def report(self, assignment, *items):
        row = self.store.read(lambda session: session.get(AssignmentRow, assignment.id))
        batch = ReportBatch(first=row.reports_taken if row else 0, reports=items)
        self.store.write(reports.take, assignment.id, batch)

    def checkpoint(self, assignment, step):
        part = CheckpointPart(epoch=0, step=step)
        self.store.write(reports.take_checkpoint, assignment.id, Upload("none", "0", 0), part)
