import asyncio
import ctypes.util
import json
import os
import re
import socket

import psutil
import pytest

from tests.support.cluster import titles_and_environments
from trainport.protocol import DeviceOffer
from trainport.refusal import Refusal
from trainport_worker.agent.devices import Device, Machine
from trainport_worker.agent.health import Health
from trainport_worker.agent.launcher import Launcher, _fork_server_environment
from trainport_worker.agent.meter import Reading
from trainport_worker.agent.probes import advice_on_mismatch
from trainport_worker.runtime.cache import Cache


def test_gpus_that_this_torch_can_never_use_are_refused(tmp_path, monkeypatch):
    if ctypes.util.find_library("cuda"):
        pytest.skip("This machine has a driver.")
    absent_gpu = Device(DeviceOffer(name="absent"), has_bf16=False, uuid="GPU-00000000")
    launcher, cache = Launcher(tmp_path, tmp_path), Cache(folder=tmp_path / "files", limit_bytes=0)
    health = Health(Machine("cuda", [absent_gpu], cores=1), launcher, cache, tmp_path)
    monkeypatch.setattr(health.meter, "read", lambda index: asyncio.sleep(0, Reading()))

    async def start():
        try:
            with pytest.raises(Refusal, match=r"CUDA.*Install.*--cpu-devices"):
                await health.check_at_start()
            async with launcher.launch("builtins:print", [{}], spawn=True) as group:
                return await group.processes[0].output.read(), await group.next_exit()
        finally:
            await launcher.close()

    output, exited = asyncio.run(start())
    assert f"family={socket.AF_UNIX.value}".encode() in output
    assert exited == (0, 0)


@pytest.mark.parametrize(
    ("complaint", "capability", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040)", (8, 0), "580.*cu126"),
        ("CUDA driver version is insufficient for CUDA runtime version", (8, 0), "580.*cu126"),
        ("no kernel image is available for execution on the device", (7, 0), "old.*7.0.*cu126"),
        ("no kernel image is available for execution on the device", (13, 0), "new.*13.0"),
        ("uncorrectable ECC error encountered", (7, 0), "^None$"),
    ],
)
def test_a_driver_or_card_that_does_not_suit_torch_is_told_what_to_install(
    complaint, capability, advice
):
    assert re.search(advice, str(advice_on_mismatch(complaint, "2.14", capability)))


@pytest.mark.parametrize(
    ("operators", "spins"),
    [({}, "30000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_threads_spin_briefly_unless_the_operator_says_otherwise(tmp_path, operators, spins):
    assert _fork_server_environment(operators, tmp_path).get("GOMP_SPINCOUNT") == spins


def test_the_hub_token_is_not_left_in_the_agents_environment(cluster):
    assert cluster.workers[0].env["HF_TOKEN"].encode() not in titles_and_environments(
        cluster.workers[0].process.pid
    )


def test_the_fork_server_has_no_thread_that_a_fork_would_lose(cluster):
    servers = psutil.Process(cluster.workers[0].process.pid).children()
    assert {server.num_threads() for server in servers} == {1}


def test_a_supervisor_takes_the_next_launch_unless_it_has_died(tmp_path, monkeypatch):
    (tmp_path / "introduce.py").write_text(
        "import json, os, psutil\n"
        "def main(_):\n"
        "    facts = {'mark': os.environ.get('MARK'), 'descriptors': psutil.Process().num_fds()}\n"
        "    print(json.dumps(facts | {'parent': os.getppid()}))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    launcher = Launcher(tmp_path, tmp_path)

    async def launch(**environment):
        async with launcher.launch("introduce:main", [environment]) as group:
            return json.loads(await group.processes[0].output.readline())

    async def launch_three():
        try:
            first, second = await launch(MARK="first"), await launch()
            supervisor = psutil.Process(second["parent"])
            supervisor.kill()
            supervisor.wait()
            return first, second, await launch()
        finally:
            await launcher.close()

    first, second, third = asyncio.run(launch_three())
    assert (first["mark"], second) == ("first", first | {"mark": None})
    assert third["parent"] != first["parent"]
    assert third["descriptors"] == first["descriptors"]
