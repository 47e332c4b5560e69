"""A dry run's bytes_per_device against the peak of the same job's largest real rank, from its start
to its end, with validation and saving. On CPU slots that is the process's peak resident memory; on
GPUs, the most that the driver showed in use, read every 20 ms. From either is taken the same
figure for a tiny job of that family and strategy: Python, torch, the libraries and CUDA's context,
which the estimate leaves out. Whatever the allocator holds and does not use is counted.
"""

import random
import time
from collections.abc import Iterator
from typing import Any

import pynvml

from benchmarks.harness import Bench, CannotRun, judge, upload_dataset
from benchmarks.machine import accelerator_for, gpu_count
from benchmarks.peaks import resident_peak
from tests.support import language
from tests.support.cluster import Cluster, on, ranks_of

TRIALS = 1
TARGET_PERCENT = 25
STEPS = 3
LORA = {"model": {"name": "huggingface", "repo": "large", "lora": True}}
RECOMPUTING = {"activation_checkpointing": True}
# Of Llama's shape, with 100 million parameters.
LARGE = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "head_dim": 64}
LARGE |= {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 16_384}
LARGE |= {"max_position_embeddings": 2048, "initializer_range": 0.02}

Spec = dict[str, Any]


def mlp(width: int, depth: int, rows: int) -> Spec:
    dataset = {"name": "synthetic", "samples": 5 * rows, "features": 64, "validation": 0.2}
    model = {"name": "mlp", "hidden": [width] * depth}
    return {"model": model, "dataset": dataset, "batch_size": rows}


def resnet(depth: int, side: int, rows: int) -> Spec:
    dataset = {"name": "fashion_mnist", "image_size": side, "limit": 4 * rows, "validation": 0.002}
    return {"model": f"resnet{depth}", "dataset": dataset, "batch_size": rows}


def llama(repo: str, chats: str, rows: int) -> Spec:
    model = {"name": "huggingface", "repo": repo}
    return {"model": model, "dataset": chats, "batch_size": rows, "precision": "fp32"}


def cases(chats: str) -> Iterator[tuple[str, Spec, Spec]]:
    """Each with its tiny twin."""
    tiny = mlp(8, 1, 8)
    yield "mlp, 100M", mlp(4096, 7, 64), tiny
    yield "mlp, 100M, sgd", mlp(4096, 7, 64) | {"optimizer": "sgd"}, tiny
    yield "mlp, 100M, deterministic", mlp(4096, 7, 64) | {"deterministic": True}, tiny
    yield "mlp, 100M, ddp on 2", mlp(4096, 7, 64) | on("ddp", 2), tiny
    yield "mlp, 100M, fsdp on 2", mlp(4096, 7, 64) | on("fsdp", 2), tiny
    yield "mlp, 2M, 65,536 rows", mlp(512, 8, 65_536), tiny
    tiny = {"model": "small_cnn", "dataset": resnet(18, 8, 2)["dataset"], "batch_size": 2}
    yield "resnet18, 64 rows of 224", resnet(18, 224, 64), tiny
    yield "resnet50, 32 rows of 160", resnet(50, 160, 32), tiny
    yield "resnet50, checkpointing", resnet(50, 160, 32) | RECOMPUTING, tiny
    yield "resnet50, bf16", resnet(50, 160, 32) | {"precision": "bf16"}, tiny
    tiny, large = llama("tiny", chats, 1), llama("large", chats, 4)
    yield "llama, 100M", large, tiny
    yield "llama, checkpointing", large | RECOMPUTING, tiny
    yield "llama, lora", large | LORA, tiny
    yield "llama, lora, bf16", large | LORA | {"precision": "bf16"}, tiny
    yield "llama, ddp on 2", large | on("ddp", 2), tiny
    yield "llama, fsdp on 2", large | on("fsdp", 2), tiny
    yield "llama, fsdp on 4", large | on("fsdp", 4), tiny


def run(bench: Bench) -> None:
    root, devices = bench.folder / "root", min(4, gpu_count() or 4)
    language.write_language_model(root / "tiny", max_position_embeddings=2048)
    language.write_language_model(root / "large", **LARGE)
    (root / "chats.jsonl").write_bytes(language.as_lines(_chats()))
    errors, baselines = [], dict[str, int]()
    with bench.cluster(devices, datasets_dir=bench.fashion_mnist(), data_root=root) as cluster:
        chats = upload_dataset(cluster, root / "chats.jsonl")["id"]
        print(f"  {'':<28}{'estimate':>12}{'measured':>12}{'error':>8}{'dry run':>10}")
        for name, spec, tiny in list(cases(chats))[:: bench.size(1, 10)]:
            parallel = spec.get("parallel", {"devices": 1})
            if parallel["devices"] > devices:
                continue
            common = {"max_steps": STEPS, "seed": 0, "parallel": parallel}
            if (twin := str(tiny | common)) not in baselines:
                cluster.run(tiny | common)  # The first job decodes the data, and that takes more.
                baselines[twin] = _peak(cluster, tiny | common, devices)
            began = time.perf_counter()
            estimated = _estimate(cluster, spec | common)
            seconds = time.perf_counter() - began
            measured = _peak(cluster, spec | common, devices) - baselines[twin]
            errors.append(100 * (estimated / measured - 1))
            sizes = f"{estimated / 1e6:>9,.0f} MB{measured / 1e6:>9,.0f} MB"
            print(f"  {name:<28}{sizes}{errors[-1]:>+7.0f}%{seconds:>8.1f} s", flush=True)
    judge(f"each within {TARGET_PERCENT}%", met=max(map(abs, errors)) <= TARGET_PERCENT)


def _chats() -> list[Spec]:
    """Their lengths vary, so the estimate has to find the largest micro-batch."""
    draw = random.Random(0)
    answers = (" ".join(draw.choices(language.DISHES, k=draw.randint(30, 300))) for _ in range(20))
    return [
        {"messages": [language.user(f"{number}"), language.assistant(answer)]}
        for number, answer in enumerate(answers)
    ]


def _estimate(cluster: Cluster, spec: Spec) -> int:
    dry_run = cluster.call("POST", "/v1/jobs", params={"dry_run": True}, json=spec).json()
    if not dry_run["memory"]:
        raise CannotRun(f"the dry run has no estimate: {dry_run['warnings']}")
    return int(dry_run["memory"]["bytes_per_device"])


def _peak(cluster: Cluster, spec: Spec, devices: int) -> int:
    job_id, peak, asked_at = cluster.submit(spec), 0, 0.0
    read = _gpu_bytes if accelerator_for(devices) == "cuda" else _resident_bytes
    job = cluster.job(job_id)
    while job["status"] in ("queued", "running"):
        if job["status"] == "running":  # Until then, the only process is the estimate's.
            peak = max(peak, *read(cluster), 0)
        time.sleep(0.02)
        if job["status"] == "queued" or time.monotonic() - asked_at > 0.2:
            job, asked_at = cluster.job(job_id), time.monotonic()
    if job["status"] != "succeeded" or job["attempt"] > 1:
        raise CannotRun(f"the job did not run straight through: {job['error'] or job['warnings']}")
    cluster.call("DELETE", f"/v1/jobs/{job_id}")
    return peak


def _resident_bytes(cluster: Cluster) -> Iterator[int]:
    return (resident_peak(rank.pid) for rank in ranks_of(cluster.workers[0]))


def _gpu_bytes(cluster: Cluster) -> Iterator[int]:
    pynvml.nvmlInit()
    for index in range(pynvml.nvmlDeviceGetCount()):
        yield pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index)).used
