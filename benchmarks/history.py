"""Gives a service a past: jobs that a simulated worker trains, and copies of them."""

import sqlite3
from contextlib import closing
from typing import Any

from tests.support.cluster import TINY_JOB, Cluster
from tests.support.fake_worker import FakeWorker, epoch, started
from trainport.protocol import MAX_REPORTS_PER_BATCH, Assignment


def train(cluster: Cluster, worker: FakeWorker, epochs: int) -> Assignment:
    """A job that has reported all its epochs, and is still running."""
    cluster.submit(TINY_JOB | {"epochs": epochs})
    assignment = worker.take()
    reports: list[dict[str, Any]] = [started(), *(epoch(n, 1 / n) for n in range(1, epochs + 1))]
    for first in range(0, len(reports), MAX_REPORTS_PER_BATCH):
        worker.report(assignment, *reports[first : first + MAX_REPORTS_PER_BATCH])
    return assignment


def copy_job(cluster: Cluster, job_id: str, numbers: range) -> list[str]:
    """Older copies of a job and its attempts, in the order of `numbers`. Returns their ids."""
    ids = [f"job_{number:020x}" for number in numbers]
    with closing(sqlite3.connect(cluster.data_dir / "service.db", timeout=60)) as link, link:
        for table, key in (("jobs", "id"), ("attempts", "job_id")):
            names = [row[1] for row in link.execute(f"PRAGMA table_info({table})")]
            values = ", ".join("?" if name == key else f'"{name}"' for name in names)
            link.executemany(
                f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {key} = ?",
                [(copy_id, job_id) for copy_id in ids],
            )
    return ids
