"""An admin's urgent job on a full cluster, where an MLP with Adam runs on two ranks. Timed from
the submit until the urgent job's stream shows its first epoch. An epoch of the displaced job is
one step, so an epoch that it reports twice is a step lost.
"""

import time

from benchmarks.harness import Bench, judge, next_epoch, show
from benchmarks.recovery import JOB, RANKS
from tests.support.cluster import TINY_JOB, Cluster, on

TRIALS = 10
TARGET_SECONDS = 3


def run(bench: Bench) -> None:
    with bench.cluster(RANKS) as cluster:
        seconds, lost = zip(*(_displace(cluster) for _ in range(bench.trials)), strict=True)
    show("submit to the urgent job's first loss", seconds, "s", digits=3)
    show("lost by the displaced job", lost, "steps", digits=0)
    judge(f"every time under {TARGET_SECONDS} s", met=max(seconds) < TARGET_SECONDS)
    judge("no step lost", met=not any(lost))


def _displace(cluster: Cluster) -> tuple[float, int]:
    job_id = cluster.submit(JOB | {"checkpoint_every_seconds": 3600})
    next_epoch(cluster, job_id, after=20)
    began = time.perf_counter()
    next_epoch(cluster, cluster.submit(TINY_JOB | on("ddp", RANKS) | {"priority": 1}))
    seconds = time.perf_counter() - began
    resumed_at = next_epoch(cluster, job_id, attempt=2)["data"]["epoch"]
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    assert cluster.wait(job_id)["attempts"][0]["end_reason"] == "preempted"
    before = [e for e in cluster.events(job_id) if (e["type"], e["attempt"]) == ("epoch", 1)]
    return seconds, before[-1]["data"]["epoch"] + 1 - resumed_at
