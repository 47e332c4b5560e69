"""Writes that share a transaction behave as if each had its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.service.bench import Bench
from tests.support.cluster import TINY_JOB
from trainport.defaults import resolve
from trainport.spec import JobSpec
from trainport_service import queue
from trainport_service.database.batches import Batcher
from trainport_service.errors import Rejection


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


def submit(change, name, key=None):
    spec = JobSpec.model_validate(TINY_JOB | {"name": name})
    return queue.submit(change, "local", spec, resolve(spec, drawn_seed=0), key)


def together(bench, *actions, cancel=()):
    """The outcomes of actions that all arrive while the writer is busy."""
    release = threading.Event()
    with ThreadPoolExecutor(1) as writer:
        writer.submit(release.wait)
        batcher = Batcher(bench.store, writer)
        outcomes = [batcher.submit(action) for action in actions]
        for index in cancel:
            outcomes[index].cancel()
        release.set()
    return outcomes


def test_they_share_one_change_and_keep_their_order(bench):
    changes = []
    submits = [partial(submit, name=f"n{number}") for number in range(20)]
    outcomes = together(bench, changes.append, *submits, changes.append)
    assert changes[0] is changes[1]
    assert [job.id for job in bench.jobs()][::-1] == [each.result() for each in outcomes[1:-1]]
    assert bench.job(outcomes[-2].result()).queue_position == 20


def test_one_that_fails_halfway_leaves_nothing_and_harms_no_other(bench):
    def fail(change):
        submit(change, "half")
        change.session.flush()
        queue.cancel(change, "job_unknown")

    outcomes = together(bench, partial(submit, name="a"), fail, partial(submit, name="b"))
    assert isinstance(outcomes[1].exception(), Rejection)
    assert [job.name for job in bench.jobs()] == ["b", "a"]
    assert [job.id for job in bench.jobs()] == [outcomes[2].result(), outcomes[0].result()]


def test_a_repeated_key_makes_one_job_and_a_cancelled_write_none(bench):
    repeated = partial(submit, name="a", key="k")
    first, _, second = together(bench, repeated, partial(submit, name="b"), repeated, cancel=[1])
    assert [job.id for job in bench.jobs()] == [first.result()] == [second.result()]
