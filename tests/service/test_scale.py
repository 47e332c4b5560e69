"""The work of a request does not grow with the history. SQLite counts it, so no test times it."""

import pytest
from sqlalchemy import event

from tests.service.bench import Bench
from tests.support.fake_worker import epoch, exited, offer
from trainport_service import events, queue
from trainport_service.cluster.views import all_workers
from trainport_service.errors import Rejection
from trainport_service.jobs import views
from trainport_service.tables import JobRow

WORKER = offer(boot=1)


def copy_job(bench, job_id, times):
    """Makes older copies of a job, far faster than submitting them."""
    columns = ", ".join(f'"{c.name}"' for c in JobRow.__table__.columns if c.name != "id")
    with bench.database.writer.begin() as connection:
        connection.exec_driver_sql(
            f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {times})
            INSERT INTO jobs (id, {columns})
            SELECT printf('job_%014x', i) || substr(id, -6), {columns} FROM n, jobs WHERE id = ?""",
            (job_id,),
        )
    bench.restart()


def instructions_by_action(folder, size):
    with Bench(folder) as bench:
        long_job = bench.submit(tags=["rare"])
        (assignment,) = bench.sync(WORKER).run
        for first in range(1, size, 200):
            bench.report(assignment, *(epoch(n, 1, 1 / n) for n in range(first, first + 200)))
        ended = bench.submit(parallel={"devices": 2})
        copy_job(bench, ended, size)
        bench.store.write(queue.cancel, ended)
        last = bench.submit(parallel={"devices": 9})
        copy_job(bench, last, size)
        with bench.database.writer.begin() as connection:
            connection.exec_driver_sql(
                "UPDATE jobs SET status = 'cancelled', finished_at = created_at "
                "WHERE status = 'queued' AND rowid % 2 AND id != ?",
                (last,),
            )
        bench.restart()
        queued = bench.jobs(3 * size, status="queued")
        assert bench.job(last).queue_position == len(queued) > size / 2

        counted = []
        for engine in (bench.database.reader, bench.database.writer):

            @event.listens_for(engine, "checkout")
            def count(connection, *_):
                connection.set_progress_handler(lambda: counted.append(1), 1)

        actions = {
            "list": lambda: bench.jobs(10),
            "list a page": lambda: bench.jobs(10, after=ended, status="cancelled"),
            "list by status": lambda: bench.jobs(10, status="failed", owner="local"),
            "list by owner": lambda: bench.jobs(10, owner="nobody"),
            "list by tag": lambda: bench.jobs(10, tag="rare"),
            "list by tag and more": lambda: bench.jobs(
                10, tag="rare", status="queued", owner="local"
            ),
            "status": lambda: bench.job(long_job),
            "status of the last in the queue": lambda: bench.job(last),
            "metrics": lambda: bench.store.read(views.epochs, long_job, size - 10, 100),
            "events": lambda: bench.store.read(events.read, long_job, size - 10, 100),
            "workers": lambda: bench.store.read(all_workers, bench.store.leases),
            "sync": lambda: bench.sync(WORKER),
            "pass": bench.store.run_pass,
            "submit": bench.submit,
            "report": lambda: bench.report(assignment, epoch(size + 1)),
            "exit": lambda: bench.report(assignment, exited("succeeded")),
        }
        work = {}
        for name, action in actions.items():
            counted.clear()
            action()
            work[name] = len(counted)
        return work


def test_no_request_does_more_work_with_ten_times_the_jobs_and_epochs(tmp_path):
    small, large = (instructions_by_action(tmp_path / str(size), size) for size in (200, 2000))
    assert {
        name: (small[name], work) for name, work in large.items() if work > 1.2 * small[name]
    } == {}
    assert min(small.values()) > 0


def test_a_full_queue_refuses_jobs_until_one_has_left_it(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_JOBS", 3)
    with Bench(tmp_path) as bench:
        job_id = bench.submit()
        copy_job(bench, job_id, 1)
        bench.submit()
        with pytest.raises(Rejection) as caught:
            bench.submit()
        assert (caught.value.status, caught.value.code) == (429, "queue_full")
        bench.store.write(queue.cancel, job_id)
        assert bench.job(bench.submit()).status == "queued"


def test_no_job_is_overlooked_behind_long_lines_of_jobs_that_cannot_start(tmp_path):
    with Bench(tmp_path) as bench:
        for devices, copies in [(3, 5), (4, 40), (10, 15), (11, 1)]:
            copy_job(bench, bench.submit(parallel={"devices": devices}), copies)
        last, urgent = (bench.submit(parallel={"devices": 2}, priority=p) for p in (0, 1))
        (assignment,) = bench.sync(WORKER).run
        assert assignment.job_id == urgent
        assert "2 free devices" in bench.job(last).status_reason
        others = [job for job in bench.jobs(status="queued") if job.id != last]
        assert all(
            f"needs {job.spec['parallel']['devices']} " in job.status_reason for job in others
        )
