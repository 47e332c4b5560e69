import asyncio
import socket

import psutil
import pytest

from trainport.protocol import DeviceOffer
from trainport.refusal import Refusal
from trainport_worker.agent.devices import Device, Machine
from trainport_worker.agent.launcher import Launcher
from trainport_worker.agent.startup import _choose_how_to_start


def test_a_gpu_that_a_fork_cannot_use_is_tried_in_a_fresh_process_and_then_refused(tmp_path):
    absent_gpu = Device(DeviceOffer(name="absent"), has_bf16=False, uuid="GPU-00000000")
    launcher = Launcher(tmp_path, tmp_path)

    async def start():
        try:
            with pytest.raises(Refusal, match=r"cannot use them: \w*Error.*--cpu-devices"):
                await _choose_how_to_start(launcher, Machine("cuda", [absent_gpu], cores=1))
            async with launcher.launch("builtins:print", [{}]) as group:
                return await group.processes[0].output.read(), await group.next_exit()
        finally:
            await launcher.close()

    output, exited = asyncio.run(start())
    assert launcher.spawn
    assert f"family={socket.AF_UNIX.value}".encode() in output
    assert exited == (0, 0)


def test_the_fork_server_has_no_thread_that_a_fork_would_lose(cluster):
    (server,) = psutil.Process(cluster.workers[0].process.pid).children()
    assert server.num_threads() == 1
