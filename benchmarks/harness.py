"""What the benchmarks share: a cluster, the data, interleaved trials and the way to print them."""

import gzip
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks import generated
from benchmarks.machine import accelerator_for
from tests.support.cluster import Cluster

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
ROOT = Path(__file__).parent.parent
PEERS = ROOT / "benchmarks" / "peers"
OURS, THEIRS = "Trainport", "the other checkout"

Side = TypeVar("Side")
Result = TypeVar("Result")
Size = TypeVar("Size")


class CannotRun(Exception):
    pass


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    folder: Path
    trials: int
    datasets_dir: Path | None
    megabytes: list[int] | None
    quick: bool = False
    cifar10: Path | None = None
    works: list[str] | None = None
    ranks: list[int] | None = None
    seconds: int = 30
    data: Path | None = None
    cases: list[str] | None = None
    generated: bool = False
    against: Path | None = None
    tunings: list[str] | None = None
    rows: int | None = None
    layout: str | None = None

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    @property
    def checkouts(self) -> dict[str, Path]:
        """This one, and the one that `--against` names, by the name of their side."""
        return {OURS: ROOT} | ({THEIRS: self.against} if self.against else {})

    def service(self, **settings: Any) -> Cluster:
        """A fresh service with no worker."""
        return Cluster(tempfile.mkdtemp(dir=self.folder), **settings)

    def service_of(self, checkout: Path, **settings: Any) -> Cluster:
        """The same, with the checkout's code."""
        env = {"PYTHONPATH": import_path(checkout)}
        return self.service(env=env, prefix=_started_as("serve"), **settings)

    @contextmanager
    def cluster(self, devices: int, checkout: Path = ROOT, **settings: Any) -> Iterator[Cluster]:
        """A service and one warm worker, which run the checkout's code."""
        accelerator = accelerator_for(devices)
        print(f"  on {devices} {accelerator} device{'s' * (devices > 1)}")
        if accelerator == "cuda":
            settings["gpus"] = ",".join(map(str, range(devices)))
        else:
            settings["cpu_devices"] = devices
        # The tests' workers have a spy on their path, and no such thing belongs in a measurement.
        env = {"PYTHONPATH": import_path(checkout)}
        with self.service_of(checkout, allow_code=settings.get("allow_code", False)) as cluster:
            cluster.add_worker(env=env, prefix=_started_as("worker"), **settings)
            yield cluster

    def fashion_mnist(self) -> Path:
        """A torchvision root that has it."""
        given = None if self.generated else self.datasets_dir
        root = (given or self.folder / "datasets").absolute()
        raw = root / "FashionMNIST" / "raw"
        if self.generated and not raw.exists():
            raw.mkdir(parents=True)
            generated.write_fashion_mnist(raw, self.size(60_000, 600))
        elif not given and not raw.exists():
            raw.mkdir(parents=True)
            for packed in DEBIAN_FASHION_MNIST.glob("*.gz"):
                (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
        if len(list(raw.glob("*-ubyte"))) < 4:
            raise CannotRun(
                f"Fashion-MNIST is not in {raw if self.datasets_dir else DEBIAN_FASHION_MNIST}. "
                "Install Debian's dataset-fashion-mnist, or give --datasets-dir a folder with the "
                "four unpacked files in FashionMNIST/raw, or add --generated."
            )
        return root

    def interleave(self, sides: Mapping[Side, Callable[[], Result]]) -> dict[Side, list[Result]]:
        """The sides run in alternating order, so that a drift favours none of them."""
        results: dict[Side, list[Result]] = {side: [] for side in sides}
        for trial in range(self.trials):
            for side in list(sides)[:: -1 if trial % 2 else 1]:
                results[side].append(sides[side]())
        return results


def import_path(checkout: Path) -> str:
    """A PYTHONPATH on which the checkout's packages come first, wherever its layout has them."""
    folders = [checkout, *(package.parent for package in checkout.glob("*/trainport_*/"))]
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def _started_as(command: str) -> tuple[str, ...]:
    """A prefix that replaces Python's arguments with those that every release knows."""
    return ("sh", "-c", f'exec "$0" -P -m trainport {command}')


def upload_dataset(cluster: Cluster, path: Path) -> dict[str, Any]:
    """The dataset, once it is ready."""
    with path.open("rb") as file:
        dataset: dict[str, Any] = cluster.call("POST", "/v1/datasets", files={"file": file}).json()
    while dataset["status"] == "processing":
        dataset = cluster.call("GET", f"/v1/datasets/{dataset['id']}", params={"wait": 30}).json()
    if dataset["status"] != "ready":
        raise CannotRun(f"{path.name} was sent, and the service says {dataset}")
    return dataset


def next_epoch(
    cluster: Cluster, job_id: str, *, attempt: int = 1, after: int = 0
) -> dict[str, Any]:
    """The attempt's first epoch event past `after`, as soon as the job's stream has it."""
    headers = {"Last-Event-ID": str(after)}
    with cluster.http.stream("GET", f"/v1/jobs/{job_id}/stream", headers=headers) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data:"):
                event: dict[str, Any] = json.loads(line.removeprefix("data:"))
                if event["type"] == "epoch" and event["attempt"] == attempt:
                    return event
    raise CannotRun(f"the job ended without that epoch: {cluster.job(job_id)['error']}")


def torchrun(ranks: int, log_dir: Path) -> list[str]:
    """The command, up to its script."""
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--log-dir={log_dir}",
    ]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


def resident_megabytes(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def show(label: str, values: Sequence[float], unit: str, digits: int = 2) -> float:
    """Print the median and the spread, and return the median."""
    median = statistics.median(values)
    spread = f"{min(values):,.{digits}f} to {max(values):,.{digits}f}"
    print(f"  {label:<44}{median:>10,.{digits}f} {unit} ({spread})", flush=True)
    return median


def judge(target: str, *, met: bool) -> None:
    print(f"  target, {target}: {'met' if met else 'MISSED'}", flush=True)


def require(promise: str, kept: bool) -> None:
    """Unlike a missed target, a broken promise is no matter of the machine, and fails the run."""
    if not kept:
        raise WrongResult(f"it is not true that {promise}")
    print(f"  {promise}: yes", flush=True)


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Within each round of trials."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]
