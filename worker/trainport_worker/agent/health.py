"""Tells the machine's faults from the jobs'. It withdraws what is faulty until a probe passes."""

import asyncio
import logging
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from trainport.protocol import Assignment, Exited, Outcome
from trainport.refusal import Refusal
from trainport.resources import JobError, WorkerProblem
from trainport_worker.agent.devices import Machine
from trainport_worker.agent.launcher import Launcher
from trainport_worker.agent.meter import Meter, Reading
from trainport_worker.agent.probes import advice_on_mismatch, probe_disk, probe_gpu
from trainport_worker.runtime.cache import Cache

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_SECONDS_BETWEEN_PROBES = 5
_FULL_SHARE = 0.9
"""A GPU is withdrawn while other programs hold this much of its memory."""
_CROWDED_SHARE = 0.5
_CROWDED_SECONDS = 600
"""The lower share holds for this long after a job has run out of memory there."""
_CROWDED = "Other programs hold over"
_REST_SECONDS, _LONGEST_REST_SECONDS = 60, 3600
"""For a GPU that fails under a job and passes the probe. It doubles each time."""
_NEVER_THE_MACHINES = ("timeout", "diverged")


class Health:
    def __init__(
        self, machine: Machine, launcher: Launcher, cache: Cache, scratch_dir: Path
    ) -> None:
        self.meter = Meter(machine)
        self.on_change: Callable[[], None] = lambda: None
        self._machine = machine
        self._launcher = launcher
        self._cache = cache
        self._folders = scratch_dir, cache.folder
        self._gpus = range(len(machine.devices) if machine.accelerator == "cuda" else 0)
        self._problems: dict[int | None, WorkerProblem] = {}
        """By device, and under None that of the disk."""
        self._mismatched: set[int] = set()
        self._probe_due_at: defaultdict[int, float] = defaultdict(float)
        self._crowded_until: defaultdict[int, float] = defaultdict(float)
        self._rest_until: defaultdict[int, float] = defaultdict(float)
        self._rests: Counter[int] = Counter()
        self._needs_room = False
        """The disk is so nearly full that a job has failed on it."""
        self._device_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._claims: Counter[int] = Counter()
        """How many hold each device, or wait for it."""
        self._disk_lock = asyncio.Lock()

    @property
    def problems(self) -> list[WorkerProblem]:
        return sorted(self._problems.values(), key=lambda problem: problem.device or "")

    @asynccontextmanager
    async def holding(self, devices: list[int]) -> AsyncIterator[None]:
        """A probe may be using them, or the ranks of an attempt whose lease has lapsed."""
        async with AsyncExitStack() as held:
            self._claims.update(devices)
            held.callback(self._claims.subtract, devices)
            for device in sorted(devices):
                await held.enter_async_context(self._device_locks[device])
            yield

    async def check_at_start(self) -> None:
        """Refuses only what no wait could fix."""
        await self.check_disk()
        await self._check_gpus(self._gpus, compute=True)
        if self._gpus and len(self._mismatched) == len(self._gpus):
            raise Refusal("GPUs", f"{self._problems[0].message} Or use --cpu-devices.")

    async def watch_disk(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.check_disk()

    async def watch_gpus(self) -> None:
        while self._gpus:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            due = [index for index in self._gpus if now >= self._probe_due_at[index]]
            await self._check_gpus(filter(self._is_in_doubt, due), if_idle=True)

    async def check_disk(self) -> WorkerProblem | None:
        async with self._disk_lock:
            probe = partial(probe_disk, *self._folders, roomy=self._needs_room)
            if problem := await asyncio.to_thread(probe):
                await self._empty_cache()
                problem = await asyncio.to_thread(probe)
            self._needs_room &= problem is not None
            self._record(None, problem)
        return problem

    async def refusal(self, devices: list[int]) -> Exited | None:
        """How an attempt on these devices ends if it should not even begin."""
        await self.check_disk()
        await self._check_gpus(index for index in devices if index not in self._problems)
        problem = self._first_problem([None, *devices])
        if problem is None:
            return None
        return Exited(
            outcome="declined", error=JobError(code=problem.code, message=problem.message)
        )

    async def diagnose(self, exited: Exited, assignment: Assignment, scratch: Path) -> Exited:
        """The probes decide whose an error is, unless the GPU owns up. The ranks must be gone."""
        error, devices = exited.error, assignment.devices
        if error is None or error.code in _NEVER_THE_MACHINES:
            return exited
        if error.code == "device_unusable":
            by_rank = dict(zip(assignment.ranks, devices, strict=False))
            is_known = len(by_rank) == len(devices) and error.rank in by_rank
            self._rest([by_rank[error.rank or 0]] if is_known else devices)
        if problem := await self._diagnose_gpus(devices, error):
            # No job is the cause of another program's memory, however often it meets that.
            is_foreign = problem.message.startswith(_CROWDED)
            return _blamed("declined" if is_foreign else "machine_fault", problem, error)
        if exited.peer_lost:
            return exited
        # Libraries word a failed write in many ways, so look while the job's files are there.
        symptom = await asyncio.to_thread(probe_disk, *self._folders)
        if symptom is None and error.code != "disk_full":
            return exited
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        async with self._disk_lock:
            self._needs_room = True
        if problem := await self.check_disk():
            return _blamed("machine_fault", problem, error)
        await self._empty_cache()
        return _blamed("out_of_disk", symptom or error, error)

    async def _diagnose_gpus(self, devices: list[int], error: JobError) -> WorkerProblem | None:
        if error.code == "out_of_memory":
            self._crowded_until.update(dict.fromkeys(devices, time.monotonic() + _CROWDED_SECONDS))
        await self._check_gpus(devices, compute=True)
        for index in set(devices).difference(self._problems):
            self._crowded_until.pop(index, None)
        if problem := self._first_problem(devices):
            # A driver or a link takes several down at once. No job should find them one by one.
            others = set(self._gpus).difference(self._problems)
            await self._check_gpus(others, compute=True, if_idle=True)
        return problem

    async def _check_gpus(
        self, devices: Iterable[int], *, compute: bool = False, if_idle: bool = False
    ) -> None:
        async def check(index: int) -> None:
            if not (if_idle and self._claims[index]):
                await self._check_gpu(index, compute=compute)

        await asyncio.gather(*(check(index) for index in devices if index in self._gpus))

    async def _check_gpu(self, index: int, *, compute: bool) -> None:
        """With the device held, all the memory that is in use is other programs'."""
        async with self.holding([index]):
            message = self._fault_in(index, await self.meter.read(index))
            if message is None and (compute or index in self._problems):
                message = await self._probe(index)
            problem = None
            if message:
                problem = WorkerProblem(
                    code="device_unusable", message=message, device=f"cuda:{index}"
                )
            self._record(index, problem)

    def _rest(self, devices: list[int]) -> None:
        for index in devices:
            seconds = min(_REST_SECONDS * 2 ** self._rests[index], _LONGEST_REST_SECONDS)
            self._rest_until[index] = time.monotonic() + seconds
        self._rests.update(devices)

    def _fault_in(self, index: int, reading: Reading) -> str | None:
        if reading.error:
            return f"NVML cannot read the GPU: {reading.error}. Check nvidia-smi."
        if time.monotonic() < self._rest_until[index]:
            return "The GPU reported a fault under a job, and rests for a while. Check nvidia-smi."
        used, total = (
            reading.usage.memory_used_bytes,
            self._machine.devices[index].offer.memory_bytes,
        )
        share = _CROWDED_SHARE if time.monotonic() < self._crowded_until[index] else _FULL_SHARE
        if used and total and used > share * total:
            return f"{_CROWDED} {share:.0%} of the GPU's memory. See nvidia-smi."
        return None

    async def _probe(self, index: int) -> str | None:
        complaint = await probe_gpu(self._launcher, self._machine, index)
        if complaint is None:
            return None
        self._probe_due_at[index] = time.monotonic() + _SECONDS_BETWEEN_PROBES
        capability = self._machine.devices[index].capability
        if advice := advice_on_mismatch(complaint, self._launcher.torch_version, capability):
            self._mismatched.add(index)
        return advice or f"The GPU does not compute. Check nvidia-smi. {complaint}"

    def _is_in_doubt(self, index: int) -> bool:
        readings = self.meter.latest[index : index + 1]
        return index in self._problems or any(self._fault_in(index, each) for each in readings)

    def _first_problem(self, places: Iterable[int | None]) -> WorkerProblem | None:
        return next(filter(None, map(self._problems.get, places)), None)

    async def _empty_cache(self) -> None:
        """Its limit may be more than the disk holds."""
        with suppress(OSError):
            await asyncio.to_thread(self._cache.make_room, self._cache.limit_bytes)

    def _record(self, device: int | None, problem: WorkerProblem | None) -> None:
        if problem == self._problems.get(device):
            return
        name = "This worker" if device is None else f"cuda:{device}"
        if problem:
            self._problems[device] = problem
            log.warning("%s takes no work for now. %s", name, problem.message)
        else:
            del self._problems[device]
            log.info("%s takes work again", name)
        self.on_change()


def _blamed(outcome: Outcome, cause: WorkerProblem | JobError, error: JobError) -> Exited:
    if cause.code != error.code:
        message = f"{cause.message} The job's error was: {error.message}"
        error = error.model_copy(update={"code": cause.code, "message": message})
    return Exited(outcome=outcome, error=error)
