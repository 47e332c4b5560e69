"""GPUs that exist only for a worker's agent, and that a test can break. Ranks train on the CPU.

Each is a file that holds its state. Run as a program, this is a worker that has them.
"""

import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml

SOUND = "sound"
LOST = "lost"
"""NVML cannot read it, and CUDA cannot use it."""
BROKEN = "broken"
"""CUDA cannot use it, though NVML sees nothing wrong."""
FLAKY = "flaky"
"""It passes a probe, and fails under a job."""
FILLED = "filled"
CROWDED = "crowded"
"""Another program leaves room for a probe, and none for a job."""

_MEMORY_BYTES = 100 * 2**20
_USED_SHARES = {FILLED: 0.99, CROWDED: 0.7}
_PROBE_ERRORS = {LOST: "unknown error", BROKEN: "unknown error", FILLED: "out of memory"}
_RANK_ERRORS = _PROBE_ERRORS | {CROWDED: "out of memory", FLAKY: "uncorrectable ECC error"}


class FakeGpus:
    def __init__(self, folder, count, memory_bytes=_MEMORY_BYTES):
        self._folder, self.count = Path(folder), count
        self._folder.mkdir(parents=True)
        (self._folder / "memory").write_text(str(memory_bytes))
        self.set(SOUND, *range(count))

    def set(self, state, *indices):
        for index in indices:
            (self._folder / "next").write_text(state)
            (self._folder / "next").replace(self._folder / f"GPU-{index}")

    def options(self, env=()):
        """For `Cluster.add_worker`."""
        from tests.support.workers import WORKER_ENV

        path = os.pathsep.join([WORKER_ENV["PYTHONPATH"], str(Path(__file__).parents[2])])
        return {
            "prefix": [sys.executable, "-P", "-m", __name__],
            "env": dict(env) | {"PYTHONPATH": path, "FAKE_GPUS": str(self._folder)},
            "gpus": ",".join(map(str, range(self.count))),
        }


def probe(agent):
    if words := _cuda_error(_PROBE_ERRORS):
        print(f"RuntimeError: CUDA error: {words}", flush=True)
        os._exit(1)


def rank(agent: socket.socket):
    from trainport_worker.programs import failures, rank
    from trainport_worker.runtime.channel import Channel

    if words := _cuda_error(_RANK_ERRORS):
        error = RuntimeError(f"CUDA error: {words}")
        Channel(agent).finish(failures.explain(error, 0, Path(os.environ["TMPDIR"]), training=True))
    rank.main(agent)


def _state(uuid):
    return Path(os.environ["FAKE_GPUS"], uuid).read_text()


def _cuda_error(errors):
    states = map(_state, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return next(filter(None, map(errors.get, states)), None)


def _handle(uuid):
    if _state(uuid) == LOST:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    return uuid


def _memory(uuid):
    total = int(_state("memory"))
    return SimpleNamespace(total=total, used=int(_USED_SHARES.get(_state(uuid), 0) * total))


def main():
    from trainport_worker.agent import attempt, health, probes, startup

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: len(list(Path(os.environ["FAKE_GPUS"]).glob("GPU-*")))
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: _handle(f"GPU-{index}")
    pynvml.nvmlDeviceGetHandleByUUID = pynvml.nvmlDeviceGetUUID = _handle
    pynvml.nvmlDeviceGetName = lambda uuid: "imaginary"
    pynvml.nvmlDeviceGetMemoryInfo = _memory
    pynvml.nvmlDeviceGetUtilizationRates = lambda uuid: SimpleNamespace(gpu=0)
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda uuid: (7, 5)
    probes.PROBE_ENTRY, attempt.RANK_ENTRY = f"{__spec__.name}:probe", f"{__spec__.name}:rank"
    health._REST_SECONDS = 3
    request = attempt.RankRequest
    attempt.RankRequest = lambda **fields: request(**fields | {"accelerator": "cpu"})
    return startup.main()


if __name__ == "__main__":
    sys.exit(main())
