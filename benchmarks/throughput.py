"""Training beside the peers, on one device and under `ddp` on two ranks. All sides have the same
model, number of images, batch, SGD with momentum and cores, no validation, and an untimed trial
first. The peers draw their own sample and initial weights, and have channels-last and a fused
optimizer. On a GPU they also have TF32, bf16 where our job has it, cudnn.benchmark, loader
processes and pinned memory.

Trainport   POST to the job's end, on a warm worker with the data in its cache, for as many epochs
            as fill --seconds. That includes making the model, reporting, and storing the last
            checkpoint and the weights.
peers       Their epochs alone: no imports, set-up, logging or checkpoint. So they run fewer.
            "in memory" takes its batches from one tensor of ready images, and augments nothing.
            The others have a DataLoader, which transforms decoded images one by one.
limit       Bare steps on one ready batch, tuned as our worker tunes them.
"""

import math
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import works
from benchmarks.harness import OURS, Bench, judge, ratios, show
from benchmarks.peers.process import Peer
from benchmarks.peers.setting import TrialRequest
from benchmarks.works import WORKS, Data, Work
from tests.support.cluster import Cluster
from trainport.metadata import ModelMetadata
from trainport.spec import ResolvedSpec

TRIALS = 3
DDP_LOADER_TARGET = 1.2
LIMIT_TARGET_PERCENT = 90
ACCURACY_TARGET_POINTS = 0.5
IN_MEMORY, LIMIT = "in memory", "limit"
_SHARE_OF_OUR_EPOCHS = 0.2
_LONGEST_SECONDS = 3600
_LIBRARIES = {"Lightning": "lightning", "Accelerate": "accelerate"}


@dataclass(frozen=True)
class OurTrial:
    seconds: float
    losses: list[float]
    epoch_seconds: float


def run(bench: Bench) -> None:
    root = bench.fashion_mnist()
    for ranks in bench.ranks or (1, 2):
        with ExitStack() as stack:
            peers = {
                side: stack.enter_context(Peer(module, ranks, bench.folder))
                for side, module in _peer_modules(ranks).items()
            }
            cluster = stack.enter_context(bench.cluster(ranks, datasets_dir=root))
            chosen = {name: WORKS[name] for name in bench.works or WORKS}
            sets = {work.data for work in chosen.values()}
            data = {name: works.load(name, bench, cluster) for name in sets}
            for name, work in chosen.items():
                print(f"\n  -- {name}, {'ddp on 2 ranks' if ranks > 1 else 'one device'}")
                if found := data[work.data]:
                    _compare(bench, cluster, peers, work, found, ranks)
                else:
                    print(
                        "  skipped: give --generated, --cifar10, or a --datasets-dir with CIFAR-10"
                    )


def _peer_modules(ranks: int) -> dict[str, str]:
    if ranks > 1:
        return {"torchrun": "textbook", IN_MEMORY: "in_memory", LIMIT: "limit"}
    modules = {"textbook loop": "textbook"}
    for side, library in _LIBRARIES.items():
        if find_spec(library):
            modules[side] = f"with_{library}"
        else:
            print(f"  left out: {side} is not installed. pip install -e '.[bench]'")
    return modules | {IN_MEMORY: "in_memory", LIMIT: "limit"}


def _compare(
    bench: Bench, cluster: Cluster, peers: dict[str, Peer], work: Work, data: Data, ranks: int
) -> None:
    rows = work.rows(bench, ranks)
    job = work.job(data.ours | {"limit": rows}, ranks, epochs=2)
    first = cluster.run(job, _LONGEST_SECONDS)
    spec = ResolvedSpec.model_validate(first["spec"])
    if work.precision and spec.precision == "fp32":
        print("  skipped: this CPU has no bf16, so `auto` is fp32")
        return
    epoch_seconds = cluster.metrics(first["id"])[-1]["seconds"]
    epochs = bench.size(math.ceil(bench.seconds / epoch_seconds), 1)
    metadata = ModelMetadata.model_validate_json(cluster.artifact(first["id"], "model.json"))

    def request(epochs: int, images: Path) -> TrialRequest:
        shorter = spec.model_copy(update={"epochs": epochs})
        return TrialRequest(metadata=metadata, spec=shorter, images=images)

    few = data.write_sample(bench.folder / "few.npz", 2 * work.batch_size)
    for peer in peers.values():
        peer.train(request(1, few))
    images = data.write_sample(bench.folder / "images.npz", rows)
    share = math.ceil(epochs * _SHARE_OF_OUR_EPOCHS)
    lengths = {side: share if side in (IN_MEMORY, LIMIT) else 1 for side in peers}
    sides = {side: partial(peers[side].train, request(lengths[side], images)) for side in peers}
    print(f"  {epochs} epochs of {rows:,} images, batch {work.batch_size}, {spec.precision}")
    # Ours goes between its two closest rivals, so that the machine has little time to drift.
    order = {IN_MEMORY: sides[IN_MEMORY], OURS: partial(_ours, cluster, job | {"epochs": epochs})}
    trials = bench.interleave(order | {LIMIT: sides[LIMIT]} | sides)
    _report(trials, rows, lengths | {OURS: epochs}, work, ranks)
    if work.precision and ranks == 1 and not bench.generated:
        _compare_accuracy(bench, cluster, work)


def _ours(cluster: Cluster, spec: dict[str, Any]) -> OurTrial:
    began = time.perf_counter()
    job = cluster.run(spec, timeout=_LONGEST_SECONDS)
    seconds = time.perf_counter() - began
    epochs = cluster.metrics(job["id"])
    cluster.call("DELETE", f"/v1/jobs/{job['id']}")
    return OurTrial(seconds, [e["loss"] for e in epochs], sum(e["seconds"] for e in epochs))


def _report(
    trials: dict[str, list[Any]], rows: int, epochs: dict[str, int], work: Work, ranks: int
) -> None:
    rates = {side: [rows * epochs[side] / t.seconds for t in trials[side]] for side in trials}
    ours, limit = rates.pop(OURS), rates.pop(LIMIT)
    show(OURS, ours, "samples/s", digits=0)
    show("  a run lasts", [trial.seconds for trial in trials[OURS]], "s", digits=1)
    show("  outside its epochs", [t.seconds - t.epoch_seconds for t in trials[OURS]], "s")
    for side in rates:
        show(side, rates[side], "samples/s", digits=0)
        theirs, our_loss = trials[side][0].loss, trials[OURS][0].losses[epochs[side] - 1]
        print(f"    its loss in epoch {epochs[side]} is {theirs:.3f}, and ours {our_loss:.3f}")
    show(LIMIT, limit, "samples/s", digits=0)
    in_memory = rates.pop(IN_MEMORY)
    loader = max(rates, key=lambda side: statistics.median(rates[side]))
    lead = show(f"against the best DataLoader, {loader}", ratios(ours, rates[loader]), "times")
    faster = min(lead, show("against the loop in memory", ratios(ours, in_memory), "times"))
    share = show("of the limit", [100 * part for part in ratios(ours, limit)], "%", digits=0)
    loader_target = DDP_LOADER_TARGET if ranks > 1 else work.loader_target
    judge(f"{loader_target} times the best DataLoader", met=lead >= loader_target)
    if target := work.targets[ranks > 1]:
        judge(f"{target} times the fastest peer", met=faster >= target)
    judge(f"{LIMIT_TARGET_PERCENT}% of the limit", met=share >= LIMIT_TARGET_PERCENT)


def _compare_accuracy(bench: Bench, cluster: Cluster, work: Work) -> None:
    """With the model's own recipe and all the data, as a trial is too short to settle."""
    dataset = {"name": work.data} | bench.size({}, {"limit": 256})
    job = {"model": work.model, "dataset": dataset, "epochs": bench.size(2, 1), "seed": 0}
    percent = {}
    for precision in ("fp32", work.precision):
        last = cluster.metrics(cluster.run(job | {"precision": precision}, _LONGEST_SECONDS)["id"])[
            -1
        ]
        accuracy = [100 * last["metrics"]["val_accuracy"]]
        percent[precision] = show(f"held-out accuracy, {precision}", accuracy, "%")
    lost = percent["fp32"] - percent[work.precision]
    judge(f"within {ACCURACY_TARGET_POINTS} points", met=lost <= ACCURACY_TARGET_POINTS)
