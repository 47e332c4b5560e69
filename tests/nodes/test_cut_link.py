"""Two workers in network namespaces of the test's own, joined by one link that it can cut."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.nodes.jobs import EXACT_JOB, SLOWLY, end_reasons, last_weights
from tests.support.cluster import TINY_JOB, Cluster, on, ranks_of, wait_until

NEAR, FAR = "10.77.0.1", "10.77.0.2"
CLONE_NEWNET = 0x40000000


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


@contextmanager
def two_machines():
    """Moves this thread to one namespace, and gives the prefix that runs a command in another."""
    if not all(map(shutil.which, ["ip", "ss", "nsenter"])):
        pytest.skip("needs `ip` and `ss` from iproute2, and `nsenter`")

    def enter_new_namespace():
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")

    enter_new_namespace()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as anchor:
        enter_new_namespace()
        far = ["nsenter", f"--net=/proc/{anchor.pid}/ns/net"]
        ip(f"link add near type veth peer name far netns {anchor.pid}")
        for name, address, prefix in (("near", NEAR, ()), ("far", FAR, far)):
            ip(f"address add {address}/24 dev {name}", prefix)
            ip(f"link set {name} up", prefix)
            ip("link set lo up", prefix)
        yield far


def listening(prefix=()):
    lines = subprocess.check_output([*prefix, "ss", "-Hltn"], text=True).splitlines()
    return {line.split()[3].rpartition(":")[0] for line in lines}


def cut_the_link(folder):
    with two_machines() as far, Cluster(folder, keys=True, host=NEAR, lease_seconds=4) as cluster:
        options = {"cpu_devices": 1, "env": {"no_proxy": NEAR}}
        a = cluster.add_worker("a", wait=False, **options)
        b = cluster.add_worker("b", prefix=far, **options)
        a.wait_for_output("is online")

        # A firewall that lets the far worker reach the service, and nothing else.
        ip(f"rule add pref 1 ipproto tcp dport {cluster.http.base_url.port} lookup main", far)
        ip("rule add pref 2 ipproto tcp prohibit", far)
        job = cluster.wait(cluster.submit(TINY_JOB | on("ddp", 2, nodes=2) | {"max_attempts": 1}))
        assert job["error"]["code"] == "unreachable"
        assert f"Rank 1 at {FAR} cannot reach rank 0 at {NEAR}" in job["error"]["message"]
        ip("rule delete pref 2", far)

        job_id = cluster.submit(EXACT_JOB | SLOWLY | on("ddp", 2, nodes=2, min_devices=1))
        wait_until(lambda: cluster.job(job_id)["checkpoint"], "a checkpoint")
        ip("link set far down", far)
        assert (listening(), listening(far)) == ({NEAR}, {FAR})
        job = cluster.wait(job_id)
        assert end_reasons(job) == ["worker_lost", "succeeded"]
        assert last_weights(cluster, job) == last_weights(cluster, cluster.run(EXACT_JOB))

        assert ranks_of(b)
        ip("link set far up", far)
        wait_until(lambda: not ranks_of(b), "the far worker to end its stale rank")


def test_a_firewall_is_named_and_a_cut_link_costs_nothing_but_time(tmp_path):
    # A namespace belongs to a thread, so the rest of the suite stays where it is.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(cut_the_link, tmp_path).result()
