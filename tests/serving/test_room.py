"""Which warm processes a worker gives up when their memory is past its limit."""

import asyncio
from types import SimpleNamespace

import pytest

from trainport_worker.agent import warm
from trainport_worker.runtime.errors import JobFailure


def test_the_longest_unused_go_first_and_none_that_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "_SECONDS_FOR_ROOM", 0)
    told = []
    context = SimpleNamespace(scratch_dir=tmp_path, warm_memory_bytes=100)
    processes = warm.WarmProcesses(context, told.append)

    def load(model, size_bytes, device=None, *, is_endpoints=False):
        process = asyncio.run(processes.process_for(str(model), device, size_bytes))
        process.models[model] = is_endpoints
        return process

    load(1, 30, is_endpoints=True)
    load(2, 30)
    load(3, 30)
    load(4, 500, device=0)
    busy = load(5, 30)
    assert [(each.id, each.error.code) for each in told] == [(2, "unloaded")]
    busy.under_way.add(99)
    with pytest.raises(JobFailure, match="no room"):
        load(6, 80)
    busy.under_way.clear()
    load(7, 500)
    assert [each.id for each in told] == [2, 3, 1, 5]
