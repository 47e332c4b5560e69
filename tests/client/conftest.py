import pytest

from tests.support.cluster import TINY_JOB
from trainport import Client


@pytest.fixture
def client(cluster):
    with Client(cluster.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def finished(cluster):
    """The id of a job that has succeeded on two ranks, for tests that only read."""
    return cluster.run(TINY_JOB | {"parallel": {"strategy": "ddp", "devices": 2}})["id"]
