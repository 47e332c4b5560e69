"""A generated CSV of numbers and categories, from POST /v1/datasets until it is ready. Meanwhile
another client calls GET /v1/jobs twenty times a second. The memory is the peak of the service's
own process, a fresh one for each upload; files are read in a child with a cap of its own.
"""

import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import Bench, CannotRun, show, upload_dataset
from tests.support.cluster import Cluster

TRIALS = 1
MEGABYTES = [100, 300, 1000]
_ROWS_IN_A_BLOCK = 10_000
_PROBE_SECONDS = 0.05


@dataclass(frozen=True)
class Trial:
    seconds: float
    idle_megabytes: float
    peak_megabytes: float
    latencies_ms: list[float]


def run(bench: Bench) -> None:
    sides = {}
    for size in bench.megabytes or MEGABYTES:
        path = bench.folder / f"{size}.csv"
        sides[size] = partial(_measure, path, _write_csv(path, size))
    for size, trials in bench.interleave(sides).items():
        in_hundreds = (bench.folder / f"{size}.csv").stat().st_size / 1e8
        show(f"{size} MB", [trial.seconds for trial in trials], "s")
        show("  for each 100 MB", [trial.seconds / in_hundreds for trial in trials], "s")
        show("  service before", [trial.idle_megabytes for trial in trials], "MB", digits=0)
        show("  service at its peak", [trial.peak_megabytes for trial in trials], "MB", digits=0)
        medians = [statistics.median(trial.latencies_ms) for trial in trials]
        show("  GET /v1/jobs, typical", medians, "ms", digits=1)
        slowest = [max(trial.latencies_ms) for trial in trials]
        show("  GET /v1/jobs, slowest", slowest, "ms", digits=1)


def _write_csv(path: Path, megabytes: int) -> int:
    """Returns the number of rows."""
    random, rows, count = np.random.default_rng(0), 0, _ROWS_IN_A_BLOCK
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            columns = {f"x{n}": random.normal(size=count).round(5) for n in range(8)} | {
                "visits": random.integers(0, 1000, count),
                "region": random.choice(["north", "east", "south", "west"], count),
                "label": random.integers(0, 3, count),
            }
            options = csv.WriteOptions(include_header=not rows, quoting_style="none")
            csv.write_csv(pa.table(columns), file, options)
            rows += count
    return rows


def _measure(path: Path, rows: int) -> Trial:
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as folder,
        Cluster(folder) as cluster,
        httpx.Client(base_url=cluster.url, timeout=60, trust_env=False) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        _latency_ms(other)
        idle = _peak_megabytes(cluster)
        upload = pool.submit(_upload, cluster, path, rows)
        latencies = [_latency_ms(other)]
        while not upload.done():
            time.sleep(_PROBE_SECONDS)
            latencies.append(_latency_ms(other))
        return Trial(upload.result(), idle, _peak_megabytes(cluster), latencies)


def _upload(cluster: Cluster, path: Path, rows: int) -> float:
    began = time.perf_counter()
    dataset = upload_dataset(cluster, path)
    if dataset["rows"] != rows:
        raise CannotRun(f"{rows:,} rows were sent, and the service says {dataset}")
    return time.perf_counter() - began


def _latency_ms(http: httpx.Client) -> float:
    began = time.perf_counter()
    http.get("/v1/jobs").raise_for_status()
    return 1000 * (time.perf_counter() - began)


def _peak_megabytes(cluster: Cluster) -> float:
    status = Path(f"/proc/{cluster.service.process.pid}/status").read_text()
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kibibytes) * 1024 / 1e6
