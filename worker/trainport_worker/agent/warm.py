"""The processes that keep models warm, and the bound on their number and memory."""

import asyncio
import math
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import BaseModel

from trainport.link import REPLY, Began, End, Ended, Reply, failed
from trainport.spec import ModelSpec
from trainport_worker.agent.calls import last_output
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.launcher import Process
from trainport_worker.agent.outcome import blame
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import encode
from trainport_worker.runtime.serving import Threads

ENTRY = "trainport_worker.programs.serving.main:main"
MAX_PROCESSES = 8
MAX_MODELS_IN_A_PROCESS = 64
_SECONDS_FOR_ROOM = 10
_SECONDS_FOR_A_FIRST_REQUEST = 1
_SECONDS_TO_END_A_REQUEST = 60


class WarmProcess:
    """Whatever becomes of it, each of its models and requests gets its `Ended`."""

    def __init__(
        self, device: int | None, context: WorkerContext, send: Callable[[Reply], None]
    ) -> None:
        self.device = device
        self.scratch_dir = context.scratch_dir / f"warm-{secrets.token_hex(6)}"
        self.models: dict[int, bool] = {}
        """Whether each is an endpoint's."""
        self.under_way: set[int] = set()
        """Its requests, and the models that it is loading."""
        self.memory_bytes = 0
        self.used_at = time.monotonic()
        self.is_open = True
        self.task: asyncio.Task[None] | None = None
        self._context = context
        self._send = send
        self._unsent: list[bytes] = []
        self._process: Process | None = None
        self._threads = 0
        self._awaited_until = 0.0

    @property
    def is_idle(self) -> bool:
        return not self.under_way and time.monotonic() > self._awaited_until

    def start(self, spec: ModelSpec, *, is_trusted: bool) -> None:
        if self.task is None:
            self.scratch_dir.mkdir()
            self.task = asyncio.create_task(self._run(spec, is_trusted))

    def tell(self, order: BaseModel, threads: int) -> None:
        lines = [encode(Threads(count=threads))] if threads != self._threads else []
        self._threads = threads
        self._write(*lines, encode(order))

    def end(self, exchange: int) -> None:
        """Unload a model, or abandon a request."""
        self._write(encode(End(id=exchange)))
        if exchange in self.models:
            self.finish(Ended(id=exchange))
        elif exchange in self.under_way:
            loop = asyncio.get_running_loop()
            loop.call_later(_SECONDS_TO_END_A_REQUEST, self._close_if_stuck, exchange)

    def finish(self, last_words: Ended) -> None:
        self.under_way.discard(last_words.id)
        self.models.pop(last_words.id, None)
        self.used_at = time.monotonic()
        self._send(last_words)
        if not self.models:
            self.close()

    def close(self, code: str = "unloaded", message: str = "It made room for another.") -> None:
        was_open, self.is_open = self.is_open, False
        for exchange in {**self.models, **dict.fromkeys(self.under_way)}:
            self._send(failed(exchange, code, message))
        self.models.clear()
        self.under_way.clear()
        if was_open and self.task and self.task is not asyncio.current_task():
            self.task.cancel()

    def _close_if_stuck(self, exchange: int) -> None:
        if exchange in self.under_way:
            self.close("crashed", "The model's process was stuck, and has been ended.")

    def _write(self, *lines: bytes) -> None:
        if self._process:
            self._process.requests.writelines(lines)
        else:
            self._unsent += lines

    async def _run(self, spec: ModelSpec, is_trusted: bool) -> None:
        context = self._context
        environment = context.machine.environment([] if self.device is None else [self.device])
        try:
            async with context.launcher.launch(
                ENTRY,
                [environment | {"TMPDIR": str(self.scratch_dir)}],
                with_credentials=is_trusted,
                for_hub=bool(spec.repo),
            ) as group:
                (self._process,) = group.processes
                self._write(*self._unsent)
                tail = asyncio.create_task(last_output(self._process.output))
                heard = asyncio.create_task(self._listen(self._process.messages))
                # A process that it started may keep its socket open after it has died.
                exited = asyncio.create_task(group.next_exit())
                try:
                    await asyncio.wait([heard, exited], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await group.kill()
                await heard
                self.close("crashed", f"The model's process died. {await tail}".strip())
        except Exception as fault:
            error = blame(fault, context.scratch_dir).error
            assert error is not None
            self.close(error.code, error.message)
        finally:
            shutil.rmtree(self.scratch_dir, ignore_errors=True)

    async def _listen(self, messages: asyncio.StreamReader) -> None:
        with suppress(ConnectionError, ValueError):
            async for line in messages:
                reply = REPLY.validate_json(line)
                if reply.id not in self.under_way:  # A user's code speaks for its own model only.
                    continue
                if isinstance(reply, Ended):
                    self.finish(reply)
                    continue
                if isinstance(reply, Began) and reply.id in self.models:
                    self.under_way.remove(reply.id)
                    self.memory_bytes, self.used_at = reply.memory_bytes, time.monotonic()
                    self._awaited_until = self.used_at + _SECONDS_FOR_A_FIRST_REQUEST
                self._send(reply)


class WarmProcesses:
    """Those on devices are bounded by the devices, and so neither count nor make way."""

    def __init__(self, context: WorkerContext, send: Callable[[Reply], None]) -> None:
        self._context = context
        self._send = send
        self._named: dict[tuple[str, int | None], WarmProcess] = {}
        self._dying: set[asyncio.Task[None]] = set()

    def holder_of(self, exchange: int) -> WarmProcess | None:
        every = self._named.values()
        return next((p for p in every if exchange in p.models or exchange in p.under_way), None)

    @property
    def last_used_at(self) -> float:
        times = (math.inf if each.under_way else each.used_at for each in self._named.values())
        return max(times, default=0)

    async def process_for(self, name: str, device: int | None, size_bytes: int) -> WarmProcess:
        deadline = time.monotonic() + _SECONDS_FOR_ROOM
        while not ((found := self._named.get((name, device))) and found.is_open):
            if device is not None or self.make_room(1, size_bytes):
                self._forget_closed()
                found = self._named[name, device] = WarmProcess(device, self._context, self._send)
                found.memory_bytes = size_bytes
            elif time.monotonic() > deadline:
                message = "The worker has no room for another model, as all of its own are in use."
                raise JobFailure("busy", message)
            else:
                await asyncio.sleep(0.05)
        if len(found.models) >= MAX_MODELS_IN_A_PROCESS:
            message = f"{MAX_MODELS_IN_A_PROCESS} adapters of this base model are warm already."
            raise JobFailure("busy", message)
        return found

    def make_room(self, processes: int = 0, size_bytes: int = 0) -> bool:
        """Jobs' models go before endpoints', the longest unused first. A lone one always fits."""
        held = [each for each in self._named.values() if each.is_open and each.device is None]
        held.sort(key=lambda each: (any(each.models.values()), each.used_at))

        def fits() -> bool:
            memory_bytes = size_bytes + sum(each.memory_bytes for each in held)
            count = len(held) + processes
            return count <= 1 or (
                count <= MAX_PROCESSES and memory_bytes <= self._context.warm_memory_bytes
            )

        for each in list(held):
            if fits():
                break
            if each.is_idle:
                each.close()
                held.remove(each)
            elif not any(each.models.values()) and not each.under_way:
                break  # A job's model will soon be free to go, in place of an endpoint's.
        return fits()

    async def close(self) -> None:
        for each in self._named.values():
            each.close()
        self._forget_closed()
        if self._dying:
            await asyncio.wait(self._dying)

    def _forget_closed(self) -> None:
        for key, each in list(self._named.items()):
            if not each.is_open:
                del self._named[key]
                if each.task and not each.task.done():
                    self._dying.add(each.task)
                    each.task.add_done_callback(self._dying.discard)
