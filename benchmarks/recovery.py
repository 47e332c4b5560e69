"""An MLP with Adam on two ranks, of which one gets SIGKILL. Timed until the job's stream shows the
first epoch of the next attempt. An epoch is one step here, so that is the first new step after the
checkpoint has been fetched and restored.
"""

import itertools
import time

from benchmarks.harness import Bench, judge, next_epoch, show
from tests.support.cluster import Cluster, on, ranks_of, wait_until

TRIALS = 10
TARGET_SECONDS = 2
RANKS = 2
JOB = on("ddp", RANKS) | {
    "model": {"name": "mlp", "hidden": [256, 128]},
    "dataset": {"name": "synthetic", "samples": 1024, "features": 784, "classes": 10},
    "optimizer": "adam",
    "batch_size": 1024,
    "epochs": 1_000_000,
    "checkpoint_every_seconds": 1,
}


def run(bench: Bench) -> None:
    victims = itertools.cycle(range(RANKS))
    with bench.cluster(RANKS) as cluster:
        seconds = [_recover(cluster, next(victims)) for _ in range(bench.trials)]
    median = show("kill to the first new step", seconds, "s", digits=3)
    judge(f"under {TARGET_SECONDS} s", met=median < TARGET_SECONDS)


def _recover(cluster: Cluster, rank: int) -> float:
    job_id = cluster.submit(JOB)
    wait_until(lambda: cluster.job(job_id)["checkpoint"], "a checkpoint")
    seen = cluster.events(job_id)[-1]["id"]
    victim = ranks_of(cluster.workers[0])[rank]
    began = time.perf_counter()
    victim.kill()
    event = next_epoch(cluster, job_id, attempt=2, after=seen)
    seconds = time.perf_counter() - began
    assert event["data"]["epoch"] > 1, "the job began again instead of resuming"
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    cluster.wait(job_id)
    return seconds
