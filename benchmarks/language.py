"""LoRA of rank 16 on all linear layers for one epoch, beside TRL's SFTTrainer and DPOTrainer with
the same rows, batch size, rate and schedule. Ours is timed from the POST to the end, on a warm
worker; TRL from loading the model to its saved adapter, without its imports. Each validates once.
A short run first finds TRL's fastest layout of batches, unless --layout names one.
"""

import importlib.util
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import generated
from benchmarks.harness import Bench, CannotRun, judge, ratios, show, upload_dataset
from benchmarks.machine import accelerator_for
from benchmarks.peaks import resident_peak
from tests.support.cluster import Cluster, ranks_of

TRIALS = 1
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
LAYOUTS = {"sft": ["grouped", "padded", "padding_free", "packed"], "dpo": ["grouped", "padded"]}
ROWS_FOR_THE_LAYOUT = 6 * BATCH_SIZE
VALIDATION_SHARE = 1 / 5
MAX_VALIDATION_ROWS = 100

Row = dict[str, Any]


class Case(NamedTuple):
    method: str
    file: str
    lr: float
    target: float
    has_system: bool = True


CASES = {
    "sft": Case("sft", "e2e-train.jsonl", lr=5e-4, target=1.5),
    "sft_no_system": Case("sft", "e2e-train.jsonl", lr=5e-4, target=1.1, has_system=False),
    "dpo": Case("dpo", "e2e-preferences.jsonl", lr=1e-4, target=1.5),
}


def run(bench: Bench) -> None:
    model = _model(bench)
    with bench.cluster(1, data_root=model.parent) as cluster:
        for name in bench.tunings or CASES:
            case = CASES[name]
            train, validation = _rows(bench, case)
            print(f"  {name}: {len(train):,} rows, and {len(validation)} to validate")
            files = _write(bench.folder, train, validation)
            sides = {"Trainport": partial(_ours, cluster, _job(cluster, model, case, files))}
            if importlib.util.find_spec("trl"):
                layout = bench.layout or _fastest_layout(bench, model, case, train)
                sides[f"TRL, {layout}"] = partial(_trl, model, case, files, layout)
            else:
                print("  TRL is not installed, and is left out")
            _compare(case, bench.interleave(sides))


def _model(bench: Bench) -> Path:
    if bench.generated or bench.quick:
        return generated.write_chat_model(bench.folder / "models" / "generated", tiny=bench.quick)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "*.txt"]))


def _rows(bench: Bench, case: Case) -> tuple[list[Row], list[Row]]:
    if bench.generated or bench.quick:
        rows = generated.chats(bench.size(1000, 20), as_pairs=case.method == "dpo")
    elif bench.data and (bench.data / case.file).exists():
        rows = list(map(json.loads, (bench.data / case.file).read_bytes().splitlines()))
    else:
        raise CannotRun(f"give --data a folder with {case.file}, or add --generated")
    if not case.has_system:
        rows = [{"messages": [m for m in row["messages"] if m["role"] != "system"]} for row in rows]
    rows = rows[: bench.rows]
    held_out = min(MAX_VALIDATION_ROWS, int(len(rows) * VALIDATION_SHARE))
    return rows[held_out:], rows[:held_out]


def _write(folder: Path, *parts: list[Row]) -> list[Path]:
    paths = [folder / f"{len(rows)}-{number}.jsonl" for number, rows in enumerate(parts)]
    for path, rows in zip(paths, parts, strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


def _job(cluster: Cluster, model: Path, case: Case, files: list[Path]) -> Row:
    train, validation = (upload_dataset(cluster, path)["id"] for path in files)
    job = {
        "model": {"name": "huggingface", "repo": model.name, "lora": {"rank": 16, "alpha": 32}},
        "dataset": {"id": train, "validation": validation},
        "optimizer": {"lr": case.lr, "weight_decay": 0},
        "schedule": "cosine",
        "precision": "auto" if accelerator_for(1) == "cuda" else "fp32",
        "batch_size": BATCH_SIZE,
        "epochs": 1,
        "seed": 0,
    }
    # The worker imports transformers. With another max_length, the job finds no tokens cached.
    warm_up = job | {"dataset": job["dataset"] | {"max_length": 200}}
    cluster.call("POST", "/v1/jobs?dry_run=true", json=warm_up)
    return job


def _ours(cluster: Cluster, spec: Row) -> Row:
    began, peak_bytes = time.perf_counter(), 0
    job = cluster.job(cluster.submit(spec))
    while job["status"] in ("queued", "running"):
        ranks = ranks_of(cluster.workers[0])
        peak_bytes = max([peak_bytes, *(resident_peak(rank.pid) for rank in ranks)])
        job = cluster.call("GET", f"/v1/jobs/{job['id']}", params={"wait": 1}).json()
    if job["status"] != "succeeded":
        raise CannotRun(f"the job has failed: {job['error']}")
    measured = {"seconds": time.perf_counter() - began, "peak_bytes": peak_bytes}
    return measured | job["best"]["metrics"] | {"val_loss": job["best"]["val_loss"]}


def _trl(model: Path, case: Case, files: list[Path], layout: str) -> Row:
    options = {"layout": layout, "lr": case.lr, "schedule": "cosine", "batch-size": BATCH_SIZE}
    command = [sys.executable, "-m", "benchmarks.peers.with_trl", case.method, model, *files]
    command += [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRun(f"TRL has failed:\n{done.stderr[-2000:]}")
    result: Row = json.loads(done.stdout.splitlines()[-1])
    return result


def _fastest_layout(bench: Bench, model: Path, case: Case, rows: list[Row]) -> str:
    files = _write(bench.folder, rows[:ROWS_FOR_THE_LAYOUT], rows[:1])
    seconds = {
        layout: _trl(model, case, files, layout)["training_seconds"]
        for layout in LAYOUTS[case.method]
    }
    print("  TRL's layouts:", ", ".join(f"{name} {each:.1f} s" for name, each in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def _compare(case: Case, results: dict[str, list[Row]]) -> None:
    def each(key: str, unit: str, scale: float = 1, digits: int = 3) -> list[list[float]]:
        values = [[trial[key] * scale for trial in trials] for trials in results.values()]
        for side, measured in zip(results, values, strict=True):
            show(f"{side}: {key}", measured, unit, digits)
        return values

    seconds, memory = (
        each("seconds", "s", digits=1),
        each("peak_bytes", "GB of the host's", 1e-9, 2),
    )
    losses = each("val_loss", "")
    if case.method == "dpo":
        accuracy = min(each("val_reward_accuracy", "")[0])
        judge("a reward accuracy above 0.8", met=accuracy > 0.8)
    if len(results) > 1:
        faster = show("against TRL", ratios(*reversed(seconds)), "times")
        judge(f"{case.target} times as fast", met=faster >= case.target)
        judge("a lower peak of memory", met=max(memory[0]) < min(memory[1]))
        if case.method == "sft":
            judge("a loss within 3% of TRL's", met=max(ratios(*losses)) <= 1.03)
