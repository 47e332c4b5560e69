import asyncio

import pytest

from tests.support.fake_worker import offer
from tests.support.workers import WORKER_ENV
from trainport.protocol import SyncRequest
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.replies import Refused


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0"])
def test_a_service_on_this_machine_is_called_past_any_proxy(cluster, monkeypatch, host):
    """`trainport up --host 0.0.0.0` gives its worker the second of these."""
    for name in ("http_proxy", "no_proxy"):
        monkeypatch.setenv(name, WORKER_ENV[name])

    async def call():
        link = ServiceClient(cluster.url.replace("127.0.0.1", host))
        link._http.headers["Host"] = "localhost"  # An open service answers to no other.
        try:
            await link.sync(SyncRequest(worker=offer(), protocol=0))
        finally:
            await link.close()

    with pytest.raises(Refused, match="cannot work together"):
        asyncio.run(call())
