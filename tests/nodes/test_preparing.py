"""What the nodes settle before any rank starts: their addresses, and one checkpoint."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support.cluster import TINY_JOB
from trainport.defaults import resolve
from trainport.protocol import Assignment, NodeState
from trainport.spec import JobSpec
from trainport_worker.agent.attempt import Attempt
from trainport_worker.agent.peers import Peers
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.network import find_network


def stored(step):
    parts = [{"url": f"{step}.{part}", "sha256": "", "size_bytes": 1} for part in range(2)]
    return {"step": step, "parts": parts}


def assignment(node, nodes):
    return Assignment(
        id=f"part-{node}",
        job_id="job",
        attempt=2,
        spec=resolve(JobSpec(**TINY_JOB), drawn_seed=0),
        strategy="ddp",
        devices=[0],
        nodes=[{"name": f"w{index}", "devices": 1} for index in range(nodes)],
        node=node,
        checkpoints=[stored(9), stored(5)],
    )


@pytest.mark.parametrize(
    ("damaged", "expected"),
    [
        ([(), (), ()], ["9.0", "9.1"]),
        ([(), ("9.1",), ()], ["5.0", "5.1"]),
        ([("5.0",), ("9.1",), ()], []),
    ],
)
def test_all_nodes_resume_from_the_newest_checkpoint_that_is_whole_on_all(
    tmp_path, damaged, expected
):
    attempts = []

    def relay():
        for attempt in attempts:
            attempt.hear([other.peers.own for other in attempts])

    def attempt_of(node):
        async def download(part, path, _):
            await asyncio.sleep(0)
            path.write_text(part.url)
            return part.url not in damaged[node]

        (tmp_path / f"part-{node}").mkdir()
        client = SimpleNamespace(download=download, url=SimpleNamespace(host="127.0.0.1"))
        context = SimpleNamespace(client=client, scratch_dir=tmp_path, advertise_host=None)
        part = assignment(node, len(damaged))
        return Attempt(
            part,
            context,
            allows_code=False,
            on_change=nullcontext,
            on_news=relay,
            announce_problems=None,
            may_release=None,
        )

    async def job_files(_, checkpoint):
        return [part.read_text() for part in checkpoint]

    async def prepare():
        attempts.extend(map(attempt_of, range(len(damaged))))
        fetch = SimpleNamespace(job_files=job_files)
        return await asyncio.gather(*(attempt._fetch_files(fetch) for attempt in attempts))

    assert asyncio.run(asyncio.wait_for(prepare(), 30)) == [expected] * len(damaged)


def test_an_address_that_is_not_the_workers_own_is_named():
    assert find_network("w", "localhost", "unused").interface == "lo"
    with pytest.raises(JobFailure, match=r"w advertises 203\.0\.113\.7, which none of its own"):
        find_network("w", "203.0.113.7", "unused")


def test_loopback_is_not_offered_to_another_machine():
    peers = Peers(assignment(0, 2), on_news=nullcontext)
    peers.tell(host="127.0.0.1")
    peers.hear([NodeState(), NodeState(host="10.0.0.2")])
    with pytest.raises(JobFailure, match=r"127.0.0.1 \(w0\), 10.0.0.2 \(w1\).*--advertise-host"):
        peers.require_common_network()
