import os

import pytest
from hypothesis.internal.conjecture import providers

from tests.support.cluster import Cluster

# For the processes that tests start: many share few cores, and each imports the same source.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Hypothesis mixes in the literals of whichever of our modules are imported, so that even a seeded
# test would draw other examples after other tests. It has no public switch for that.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A service and one worker with three CPU slots. Tests leave no job of theirs running."""
    with Cluster(tmp_path_factory.mktemp("cluster"), allow_code=True) as running:
        running.add_worker(allow_code=True, env={"HF_TOKEN": "the-operators-token"})
        yield running
