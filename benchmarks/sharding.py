"""An MLP of 100 million parameters with AdamW. A peak is the largest rank's resident host memory
from its start to its end, which for us includes a checkpoint on the way and the final files. A step
is timed over the epochs after the first. The hand-written loops use fused AdamW and save nothing.
"""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import ROOT, Bench, CannotRun, judge, ratios, require, show, torchrun
from benchmarks.machine import accelerator_for, gpu_count
from benchmarks.peaks import resident_peak
from tests.support.cluster import Cluster, on, ranks_of

TRIALS = 2
STEPS_PER_EPOCH = 3
BATCH_SIZE = 128
# Adam scales a gradient that is only rounding noise up to a whole step, so any two runs that round
# differently part ways. Ours may differ by so many times what two such runs do.
TIMES_THE_CONTROL = 5

Spec = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    losses: list[float]
    seconds: list[float]
    peak_bytes: int


def big_job(bench: Bench) -> Spec:
    width, samples = bench.size(2880, 64), STEPS_PER_EPOCH * BATCH_SIZE
    return {
        "model": {"name": "mlp", "hidden": [width] * 12, "dropout": 0, "batch_norm": False},
        "dataset": {"name": "synthetic", "samples": samples, "features": width, "classes": 10},
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "schedule": "constant",
        "precision": "fp32",
        "batch_size": BATCH_SIZE,
        "epochs": 3,
        "seed": 0,
    }


def run(bench: Bench) -> None:
    ranks = min(4, gpu_count()) if gpu_count() > 1 else 4
    job = big_job(bench) | {"checkpoint_every_seconds": 1e6}
    with bench.cluster(ranks) as cluster:
        spec = cluster.call("POST", "/v1/jobs", params={"dry_run": True}, json=job).json()["spec"]
        timed = bench.interleave(
            {
                "fsdp": lambda: _ours(cluster, job | on("fsdp", ranks)),
                "fsdp by hand": lambda: _by_hand(bench, spec, ranks, ranks),
            }
        )
        # Apart from the timed ones, as the others do not save.
        saving = job | {"checkpoint_every_seconds": 1, "epochs": 2}
        peaks = {
            name: _ours(cluster, saving | on(name, count))
            for name, count in [("fsdp", ranks), ("ddp", ranks), ("single", 1)]
        }
    peaks["fsdp by hand"], peaks["a plain loop"] = (
        timed["fsdp by hand"][0],
        _by_hand(bench, spec, 1, ranks),
    )
    for name, trial in peaks.items():
        print(f"  {f'peak, {name}':<44}{trial.peak_bytes / 1e6:>10,.0f} MB")
    if accelerator_for(ranks) == "cpu":
        for ours, other, most in [("fsdp", "ddp", 0.6), ("single", "a plain loop", 1.2)]:
            share = peaks[ours].peak_bytes / peaks[other].peak_bytes
            judge(f"{ours} at most {most} times {other} (it is {share:.2f})", met=share <= most)
    steps = {
        side: [statistics.mean(trial.seconds[1:]) / STEPS_PER_EPOCH for trial in trials]
        for side, trials in timed.items()
    }
    for side, seconds in steps.items():
        show(f"a step, {side}", seconds, "s", digits=3)
    speed = show("our speed against it", ratios(*reversed(steps.values())), "times")
    judge("at least 0.9 times", met=speed >= 0.9)
    wanted = timed["fsdp by hand"][0].losses
    print(f"  the loss of fsdp by hand falls from {wanted[0]:.4f} to {wanted[-1]:.4f}")
    runs = {name: [trial] for name, trial in peaks.items() if name != "fsdp by hand"}
    runs["fsdp"] += timed["fsdp"]
    gaps = {
        name: max(abs(a - b) for t in trials for a, b in zip(t.losses, wanted, strict=False))
        for name, trials in runs.items()
    }
    for name, gap in gaps.items():
        print(f"  {f'  differs under {name} by':<44}{gap:>10.1e}")
    most = TIMES_THE_CONTROL * gaps["a plain loop"] + 1e-6
    require("all have the same losses, but for rounding", max(gaps.values()) <= most)


def _ours(cluster: Cluster, spec: Spec) -> Trial:
    job, peak_bytes = cluster.job(cluster.submit(spec)), 0
    while job["status"] in ("queued", "running"):
        # The last look must come between the last file and the ranks' end.
        ranks = ranks_of(cluster.workers[0]) if job["status"] == "running" else []
        for _ in range(25):
            peak_bytes = max([peak_bytes, *(resident_peak(rank.pid) for rank in ranks)])
            time.sleep(0.02)
        job = cluster.job(job["id"])
    if job["status"] != "succeeded" or job["attempt"] > 1:
        raise CannotRun(f"the job did not run straight through: {job['error'] or job['warnings']}")
    epochs = cluster.metrics(job["id"])
    cluster.call("DELETE", f"/v1/jobs/{job['id']}")
    return Trial([e["loss"] for e in epochs], [e["seconds"] for e in epochs], peak_bytes)


def _by_hand(bench: Bench, spec: Spec, ranks: int, devices: int) -> Trial:
    launcher = torchrun(ranks, bench.folder) if ranks > 1 else [sys.executable]
    command = [*launcher, "-m", "benchmarks.peers.plain_mlp", accelerator_for(devices)]
    done = subprocess.run(
        [*command, json.dumps(spec)], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise CannotRun(f"the loop written by hand has failed:\n{done.stderr[-2000:]}")
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    return max((Trial(**json.loads(line)) for line in lines), key=lambda trial: trial.peak_bytes)
