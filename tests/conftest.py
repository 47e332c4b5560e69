import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A service and one worker with three CPU slots. Tests leave no job of theirs running."""
    with Cluster(tmp_path_factory.mktemp("cluster"), allow_code=True) as running:
        running.add_worker(allow_code=True, env={"HF_TOKEN": "the-operators-token"})
        yield running
