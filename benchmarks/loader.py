"""A user's dataset decodes JPEGs, crops them at random to 224 px and flips them, for a model so
small that loading is the limit. Beside our job runs a plain loop over a DataLoader with as many
processes, which persist, and with pinned memory where there is a GPU. Both are timed from the end
of the first epoch to the end of the last. Then a deterministic job is paused and resumed.
"""

import re
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks import generated, photos
from benchmarks.harness import Bench, CannotRun, judge, next_epoch, ratios, require, show
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster, on, wait_until

TRIALS = 5
TARGET = 1
BATCH_SIZE = 64
LR = 0.001


def run(bench: Bench) -> None:
    folder = generated.write_photos(bench.folder / "photos", bench.size(256, 16), size=256)
    epochs = bench.size(4, 2)
    with bench.cluster(1, allow_code=True) as cluster:
        processes = _loader_processes(cluster, _job(folder, rows=4 * BATCH_SIZE, epochs=1))
        rows = BATCH_SIZE * processes * bench.size(12, 1)
        print(f"  {epochs} epochs of {rows:,} rows, {processes} loader processes on each side")
        seconds = bench.interleave(
            {
                "Trainport": partial(_ours, cluster, _job(folder, rows, epochs)),
                "DataLoader": partial(_plain_loop, folder, rows, epochs, processes),
            }
        )
        rates = {side: [rows * (epochs - 1) / each for each in seconds[side]] for side in seconds}
        for side in rates:
            show(side, rates[side], "rows/s", digits=0)
        faster = show("against the DataLoader", ratios(*rates.values()), "times")
        judge("as fast as the DataLoader", met=faster >= TARGET)
        long_job = _job(folder, rows, epochs=bench.size(epochs, 15))
        require("a resumed job has a calm one's weights", _resumes_exactly(cluster, long_job))


def _job(folder: Path, rows: int, epochs: int) -> dict[str, Any]:
    code = Path(photos.__file__).read_text()
    arguments = {"folder": str(folder), "rows": rows}
    return on("single", 1) | {
        "model": {"code": code, "class": "Glance"},
        "dataset": {"code": code, "class": "Photos", "args": arguments, "validation": 0},
        "optimizer": {"name": "sgd", "lr": LR, "momentum": 0},
        "schedule": "constant",
        "batch_size": BATCH_SIZE,
        "epochs": epochs,
        "seed": 0,
    }


def _loader_processes(cluster: Cluster, job: dict[str, Any]) -> int:
    log = cluster.logs(cluster.run(job)["id"])
    if not (found := re.search(r"(\d+) loader process", log)):
        raise CannotRun(f"the job's log names no loader processes:\n{log}")
    return int(found[1])


def _ours(cluster: Cluster, job: dict[str, Any]) -> float:
    job_id = cluster.submit(job)
    event = next_epoch(cluster, job_id)
    began = time.perf_counter()
    while event["data"]["epoch"] < job["epochs"]:
        event = next_epoch(cluster, job_id, after=event["id"])
    seconds = time.perf_counter() - began
    cluster.wait(job_id)
    return seconds


def _plain_loop(folder: Path, rows: int, epochs: int, processes: int) -> float:
    device = accelerator_for(1)
    # More threads would take the loaders' cores, and so small a model gains nothing from them.
    torch.set_num_threads(1)
    loader = DataLoader(
        photos.Photos(str(folder), rows),
        BATCH_SIZE,
        shuffle=True,
        num_workers=processes,
        persistent_workers=True,
        pin_memory=device == "cuda",
    )
    model = photos.Glance().to(device)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    ends = []
    for _ in range(epochs):
        for batch in loader:
            images, labels = (part.to(device, non_blocking=True) for part in batch)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        ends.append(time.perf_counter())
    return ends[-1] - ends[0]


def _resumes_exactly(cluster: Cluster, job: dict[str, Any]) -> bool:
    job = job | {"deterministic": True}
    job_id = cluster.submit(job)
    wait_until(lambda: cluster.job(job_id)["progress"]["step"], "the first step")
    cluster.http.post(f"/v1/jobs/{job_id}/pause")
    if (paused := cluster.wait(job_id))["status"] != "paused":
        raise CannotRun(f"the job has {paused['status']} before it could be paused")
    print(f"  paused at step {paused['progress']['step']}")
    cluster.call("POST", f"/v1/jobs/{job_id}/resume")
    if (resumed := cluster.wait(job_id))["status"] != "succeeded":
        raise CannotRun(f"the resumed job has failed: {resumed['error']}")
    calm_id = cluster.run(job)["id"]
    return len({cluster.artifact(each, "last.safetensors") for each in (job_id, calm_id)}) == 1
