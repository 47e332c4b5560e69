import pytest

from tests.gpu.devices import COUNT, REHEARSAL
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    """A service and a worker with one or two GPUs."""
    assert COUNT, "these tests need a CUDA GPU"
    devices = {"cpu_devices": COUNT} if REHEARSAL else {"gpus": ",".join(map(str, range(COUNT)))}
    # By default it takes eight minutes to give up on a rank, which no test could wait for.
    impatient_nccl = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "5"}
    with Cluster(tmp_path_factory.mktemp("gpus"), allow_code=True) as cluster:
        worker = cluster.add_worker(allow_code=True, env=impatient_nccl, **devices)
        assert "A fork cannot use CUDA" not in worker.output()
        yield cluster
