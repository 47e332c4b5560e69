"""The MLP of `sharding` is paused under fsdp on 4 ranks, goes on under fsdp on 2, where a rank is
killed while it writes its part of a checkpoint, and ends under `single`. A pause is timed from the
request until the checkpoint and both files of weights are stored. The control is a second untouched
run, which only cuts its batches differently.
"""

import signal
import time
from typing import Any

import torch
from safetensors.torch import load

from benchmarks.harness import Bench, require, show
from benchmarks.sharding import BATCH_SIZE, STEPS_PER_EPOCH, TIMES_THE_CONTROL, big_job
from tests.support.cluster import Cluster, on, ranks_of, wait_until

TRIALS = 1
PATIENCE_SECONDS = 900


def run(bench: Bench) -> None:
    job = big_job(bench) | {"micro_batch_size": BATCH_SIZE // 4, "checkpoint_every_seconds": 0.1}
    with bench.cluster(4) as cluster:
        job_id = cluster.submit(job | on("fsdp", 4) | {"epochs": 100_000})
        _await_checkpoint(cluster, job_id, after=0)
        paused = _pause(cluster, job_id, "fsdp on 4")

        cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=on("fsdp", 2))
        _await_checkpoint(cluster, job_id, after=paused["checkpoint"]["step"])
        stored = _kill_in_mid_save(cluster, job_id)
        wait_until(lambda: "from step" in _log_of(cluster, job_id, 3), "a start", PATIENCE_SECONDS)
        require(
            f"after the kill it goes on from the checkpoint of step {stored}",
            f"from step {stored}\n" in _log_of(cluster, job_id, 3),
        )
        paused = _pause(cluster, job_id, "fsdp on 2")

        cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=on("single", 1))
        _await_checkpoint(cluster, job_id, after=paused["checkpoint"]["step"] + STEPS_PER_EPOCH)
        steps = _pause(cluster, job_id, "single")["checkpoint"]["step"]
        calm = job | {"checkpoint_every_seconds": 1e6, "epochs": 100_000}
        untouched, control, first = (
            cluster.run(calm | {"max_steps": steps} | change, PATIENCE_SECONDS)["id"]
            for change in ({}, {"micro_batch_size": BATCH_SIZE}, {"max_steps": 1})
        )
        pairs = zip(cluster.metrics(job_id), cluster.metrics(untouched), strict=False)
        gap = max(abs(ours["loss"] - calm["loss"]) for ours, calm in pairs)
        wanted = _weights(cluster, untouched)
        ours, rounding, moved = (
            (_weights(cluster, each) - wanted).abs().mean() for each in (job_id, control, first)
        )
    print(f"  after {steps} steps the losses differ by {gap:.1e}")
    print(f"  and the weights by {ours / moved:.1e} of how far they have moved")
    print(f"  where the control's differ by {rounding / moved:.1e}")
    require("it matches an untouched run", ours <= TIMES_THE_CONTROL * rounding + 1e-3 * moved)


def _await_checkpoint(cluster: Cluster, job_id: str, after: int) -> None:
    def is_stored() -> bool:
        time.sleep(0.2)
        return (cluster.job(job_id)["checkpoint"] or {"step": 0})["step"] > after

    wait_until(is_stored, "a checkpoint", PATIENCE_SECONDS)


def _pause(cluster: Cluster, job_id: str, label: str) -> dict[str, Any]:
    began = time.perf_counter()
    cluster.call("POST", f"/v1/jobs/{job_id}/pause")
    job: dict[str, Any] = cluster.wait(job_id, PATIENCE_SECONDS)
    megabytes = job["checkpoint"]["size_bytes"] / 1e6
    show(f"a pause, {label}, {megabytes:,.0f} MB", [time.perf_counter() - began], "s", digits=1)
    return job


def _kill_in_mid_save(cluster: Cluster, job_id: str) -> int:
    """Returns the step of the checkpoint before."""
    victim = ranks_of(cluster.workers[0])[-1]

    def is_caught_writing() -> bool:
        victim.suspend()
        if not (is_writing := any("/checkpoint-" in file.path for file in victim.open_files())):
            victim.resume()
        return is_writing

    wait_until(is_caught_writing, "a write", PATIENCE_SECONDS)
    step: int = cluster.job(job_id)["checkpoint"]["step"]
    victim.send_signal(signal.SIGKILL)
    return step


def _log_of(cluster: Cluster, job_id: str, attempt: int) -> str:
    """From the line with which rank 0 began that attempt."""
    starts = [line for line in cluster.logs(job_id).splitlines() if "from step" in line]
    leaders = [line for line in starts if line.startswith("[rank 0]")]
    return "".join(f"{line}\n" for line in leaders[attempt - 1 :])


def _weights(cluster: Cluster, job_id: str) -> torch.Tensor:
    named = load(cluster.artifact(job_id, "last.safetensors"))
    return torch.cat([named[name].flatten() for name in sorted(named)])
