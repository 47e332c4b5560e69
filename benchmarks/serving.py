"""One row of a table through an MLP of 100M parameters, and one chat through a language model of
135M. Ours is an endpoint on one device, which the row reaches as JSON over a kept connection, and a
job's own `predict`. The peers are a bare FastAPI route around the same weights, and plain
`generate`. With --against, also that checkout's `predict`. Both models have generated weights.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks import generated
from benchmarks.harness import Bench, CannotRun, judge, ratios, require, show
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster
from tests.support.uploads import upload

TRIALS = 5
COLUMNS = [f"x{number}" for number in range(10)]
ROW = {name: round(0.1 * number - 0.3, 1) for number, name in enumerate(COLUMNS)}
CHAT = [{"role": "user", "content": "table 3 wants rice"}]
TIMES_THE_BARE_ROUTE = 2
TIMES_AS_FAST_AS_THE_OTHER = 10
SHARE_OF_PLAIN_GENERATE = 0.9


def run(bench: Bench) -> None:
    model = generated.write_chat_model(bench.folder / "models" / "generated", tiny=bench.quick)
    with bench.cluster(1, data_root=model.parent) as cluster:
        _predictions(bench, cluster)
        _tokens(bench, cluster, model)


def _predictions(bench: Bench, cluster: Cluster) -> None:
    job_id = _train_mlp(bench, cluster)
    for name in ("model.json", "model.safetensors"):
        (bench.folder / name).write_bytes(cluster.artifact(job_id, name))
    began = time.perf_counter()
    cluster.call("PUT", "/v1/endpoints/rows", json={"job": job_id, "devices": 1}, timeout=600)
    show("making the endpoint", [time.perf_counter() - began], "s")
    with ExitStack() as stack:
        bare = stack.enter_context(_bare("predict", bench.folder))
        calls = {
            "endpoint": partial(_predict, cluster.http, "/v1/endpoints/rows/predict"),
            "a job's predict": partial(_predict, cluster.http, f"/v1/jobs/{job_id}/predict"),
            "bare route": partial(_predict, bare, "/predict"),
        }
        counts = dict.fromkeys(calls, bench.size(30, 2))
        answers = [call() for call in calls.values()]
        require("all give the same prediction", max(answers) - min(answers) < 1e-3)
        if bench.against:
            other = stack.enter_context(bench.cluster(1, bench.against))
            path = f"/v1/jobs/{_train_mlp(bench, other)}/predict"
            calls["the other checkout"] = partial(_predict, other.http, path)
            counts["the other checkout"] = 1
            _predict(other.http, path)
        times = bench.interleave({k: partial(_milliseconds, calls[k], counts[k]) for k in calls})
    cluster.call("DELETE", "/v1/endpoints/rows")
    for side, measured in times.items():
        show(f"one row, {side}", measured, "ms", digits=1)
    # Where the bare route has a GPU, a job's own `predict` has none.
    for side in ("endpoint", "a job's predict")[: 1 if accelerator_for(1) == "cuda" else 2]:
        slower = show(
            f"{side} against the bare route", ratios(times[side], times["bare route"]), "times"
        )
        judge(f"at most {TIMES_THE_BARE_ROUTE} times as long", met=slower <= TIMES_THE_BARE_ROUTE)
    if theirs := times.get("the other checkout"):
        faster = show("faster than the other", ratios(theirs, times["a job's predict"]), "times")
        judge(
            f"{TIMES_AS_FAST_AS_THE_OTHER} times as fast", met=faster >= TIMES_AS_FAST_AS_THE_OTHER
        )


def _train_mlp(bench: Bench, cluster: Cluster) -> str:
    values = np.random.default_rng(0).normal(size=(64, len(COLUMNS))).round(4)
    rows = [dict(zip(COLUMNS, row, strict=True)) | {"y": row.sum().round(4)} for row in values]
    spec = {
        "model": {"name": "mlp", "hidden": bench.size([4096] * 7, [64] * 2)},
        "dataset": {"id": upload(cluster, rows), "target": "y", "validation": 0},
        "optimizer": {"name": "sgd", "lr": 1e-4, "momentum": 0},
        "epochs": 1,
        "seed": 0,
    }
    job_id: str = cluster.run(spec, timeout=600)["id"]
    return job_id


def _predict(http: httpx.Client, path: str) -> float:
    reply = http.post(path, json={"inputs": [ROW]}).raise_for_status()
    return float(reply.json()["data"][0]["prediction"])


def _milliseconds(call: Callable[[], object], count: int) -> float:
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def _tokens(bench: Bench, cluster: Cluster, model: Path) -> None:
    chats = "".join(json.dumps(row) + "\n" for row in generated.chats(8, as_pairs=False))
    spec = {
        "model": {"name": "huggingface", "repo": model.name, "lora": {"rank": 16}},
        "dataset": {"id": upload(cluster, chats.encode()), "validation": 0},
        "optimizer": {"lr": 1e-6},
        "max_steps": 1,
    }
    job_id = cluster.run(spec, timeout=600)["id"]
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (bench.folder / name).write_bytes(cluster.artifact(job_id, name))
    cluster.call("PUT", "/v1/endpoints/chat", json={"job": job_id, "devices": 1}, timeout=600)
    body = {"model": "chat", "messages": CHAT, "max_tokens": bench.size(128, 8), "temperature": 0}
    with _bare("generate", bench.folder, model) as plain:
        sides = {
            "streamed": partial(_streamed, cluster.http, body),
            "plain generate": lambda: plain.post("/generate", json=body).raise_for_status().json(),
        }
        counts = {side()["tokens"] for side in sides.values()}
        require("both write all the tokens that were asked for", counts == {body["max_tokens"]})
        results = bench.interleave(sides)
    rates = {side: [each["tokens"] / each["seconds"] for each in results[side]] for side in sides}
    for side, measured in rates.items():
        show(side, measured, "tokens/s", digits=1)
    share = show("streamed against plain", ratios(*rates.values()), "times")
    judge(f"{SHARE_OF_PLAIN_GENERATE} times the rate", met=share >= SHARE_OF_PLAIN_GENERATE)


def _streamed(http: httpx.Client, body: dict[str, Any]) -> dict[str, float]:
    """From the request to the end of the stream."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    with http.stream("POST", "/openai/v1/chat/completions", json=body) as reply:
        lines = [
            line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")
        ]
    seconds, usage = time.perf_counter() - began, json.loads(lines[-1][5:])["usage"]
    return {"seconds": seconds, "tokens": usage["completion_tokens"]}


@contextmanager
def _bare(*arguments: str | Path) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "benchmarks.peers.bare_model", accelerator_for(1), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not (url := server.stdout.readline().strip()):
                raise CannotRun("the bare route did not start; its error is above")
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
                yield http
        finally:
            server.kill()
