"""Training beside the peers, on one device and under `ddp` on two ranks. All sides have the same
model, number of images, batch, SGD with momentum and cores, no validation, and an untimed trial
first. The peers draw their own sample and initial weights. On a CPU they train in fp32. On a GPU
they have TF32, bf16 where our job has it, channels-last, cudnn.benchmark, a fused optimizer, loader
processes and pinned memory.

Trainport   POST to the job's end, on a warm worker with the data in its cache. That includes
            making the model, reporting, and storing the last checkpoint and the weights.
            "Its epochs alone" is the part of that which the job's own records give.
peers       Their epochs alone: no imports, set-up, logging or checkpoint. A DataLoader transforms
            images that are already decoded, in processes of its own where there is a GPU.
limit       As many bare steps on one ready batch, tuned as our worker tunes them.
"""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks import works
from benchmarks.harness import Bench, judge, ratios, show
from benchmarks.machine import accelerator_for
from benchmarks.peers.process import Peer
from benchmarks.peers.setting import Trial, TrialRequest
from benchmarks.works import WORKS, Data, Work
from tests.support.cluster import Cluster
from trainport.metadata import ModelMetadata
from trainport.spec import ResolvedSpec

TRIALS = 3
DDP_TARGET = 1.2
LIMIT_TARGET_PERCENT = 90
ACCURACY_TARGET_POINTS = 0.5
OURS, LIMIT = "Trainport", "limit"
_LONGEST_SECONDS = 3600
_LIBRARIES = {"Lightning": "lightning", "Accelerate": "accelerate"}


@dataclass(frozen=True)
class OurTrial:
    seconds: float
    loss: float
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
        return {"torchrun": "textbook", LIMIT: "limit"}
    modules = {"textbook loop": "textbook"}
    for side, library in _LIBRARIES.items():
        if find_spec(library):
            modules[side] = f"with_{library}"
        else:
            print(f"  left out: {side} is not installed. pip install 'trainport[bench]'")
    return modules | {LIMIT: "limit"}


def _compare(
    bench: Bench, cluster: Cluster, peers: dict[str, Peer], work: Work, data: Data, ranks: int
) -> None:
    steps = work.gpu_steps if accelerator_for(ranks) == "cuda" else work.steps
    rows, epochs = work.batch_size * bench.size(steps, 2), bench.size(work.epochs, 1) * bench.longer
    job = work.job(data.ours | {"limit": rows}, ranks, epochs)
    few_rows = 2 * work.batch_size
    first = cluster.run(job | {"epochs": 1, "dataset": job["dataset"] | {"limit": few_rows}})
    spec = ResolvedSpec.model_validate(first["spec"])
    if work.precision and spec.precision == "fp32":
        print("  skipped: this CPU has no bf16, so `auto` is fp32")
        return
    metadata = ModelMetadata.model_validate_json(cluster.artifact(first["id"], "model.json"))
    images = bench.folder / "images.npz"
    for peer in peers.values():
        peer.train(
            TrialRequest(metadata=metadata, spec=spec, images=data.write_sample(images, few_rows))
        )
    spec = spec.model_copy(update={"epochs": epochs})
    request = TrialRequest(metadata=metadata, spec=spec, images=data.write_sample(images, rows))
    print(f"  {epochs} epochs of {rows:,} images, batch {work.batch_size}, {spec.precision}")
    sides = {side: partial(peer.train, request) for side, peer in peers.items()}
    trials = bench.interleave({OURS: partial(_ours, cluster, job)} | sides)
    _report(trials, rows * epochs, work.target if ranks == 1 else DDP_TARGET)
    if work.precision and ranks == 1 and not bench.generated:
        _compare_accuracy(bench, cluster, work)


def _ours(cluster: Cluster, spec: dict[str, Any]) -> OurTrial:
    began = time.perf_counter()
    job = cluster.run(spec, timeout=_LONGEST_SECONDS)
    seconds = time.perf_counter() - began
    epochs = cluster.metrics(job["id"])
    cluster.call("DELETE", f"/v1/jobs/{job['id']}")
    return OurTrial(seconds, epochs[-1]["loss"], sum(epoch["seconds"] for epoch in epochs))


def _report(trials: dict[str, list[Trial | OurTrial]], samples: int, target: float) -> None:
    rates = {side: [samples / trial.seconds for trial in trials[side]] for side in trials}
    for side, results in trials.items():
        loss = statistics.median(trial.loss for trial in results)
        label = side if side == LIMIT else f"{side}, to a loss of {loss:.3f}"
        show(label, rates[side], "samples/s", digits=0)
    ours, limit = rates.pop(OURS), rates.pop(LIMIT)
    fastest = max(rates, key=lambda side: statistics.median(rates[side]))
    faster = show(f"against the fastest peer, {fastest}", ratios(ours, rates[fastest]), "times")
    in_epochs = [samples / trial.epoch_seconds for trial in trials[OURS]]
    show("  in its epochs alone", ratios(in_epochs, rates[fastest]), "times")
    show("the limit against that peer", ratios(limit, rates[fastest]), "times")
    share = show("of the limit", [100 * part for part in ratios(ours, limit)], "%", digits=0)
    show("  in its epochs alone", [100 * part for part in ratios(in_epochs, limit)], "%", digits=0)
    show("  outside its epochs", [t.seconds - t.epoch_seconds for t in trials[OURS]], "s")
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
