"""The worker's end of `trainport.link`: orders go to the warm processes, and replies back."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, suppress
from pathlib import Path

from trainport import link
from trainport.link import (
    Began,
    Chat,
    End,
    Ended,
    Heard,
    Keep,
    Load,
    Order,
    Predict,
    Recommend,
    Reply,
    failed,
)
from trainport.protocol import WorkerOffer
from trainport_worker.agent.calls import model_of
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.fetching import Fetcher
from trainport_worker.agent.outcome import blame
from trainport_worker.agent.replies import Refused, Unavailable, pauses
from trainport_worker.agent.warm import WarmProcess, WarmProcesses
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.serving import LocalLoad, LocalPredict

log = logging.getLogger(__name__)

_SECONDS_TO_BE_HEARD = 2


class Link:
    def __init__(
        self, offer: WorkerOffer, context: WorkerContext, is_training: Callable[[], bool]
    ) -> None:
        self._offer = offer
        self._context = context
        self._is_training = is_training
        self._warm = WarmProcesses(context, self._send)
        self._unsent: list[bytes] = []
        self._has_news = asyncio.Event()
        self._is_heard = asyncio.Event()
        self._preparing: dict[int, asyncio.Task[None]] = {}
        """The exchanges that need files, until the process has read them."""
        self._read: dict[int, asyncio.Event] = {}

    @property
    def last_used_at(self) -> float:
        return min(self._warm.last_used_at, time.monotonic())

    async def keep_open(self) -> None:
        waits = pauses()
        try:
            while True:
                try:
                    await self._serve(f"/v1/workers/links/{secrets.token_hex(10)}")
                except (Unavailable, Refused) as error:  # `sync` meets the same, and tells of it.
                    log.debug("The link is lost: %s", error)
                except Exception:
                    log.exception("The link failed")
                await self._drop_everything()
                await asyncio.sleep(next(waits))
        finally:
            await self._drop_everything()

    async def _serve(self, url: str) -> None:
        """Until either direction ends. A `TaskGroup` would lose a cancellation that comes then."""
        is_known = asyncio.Event()
        both = [asyncio.create_task(each(url, is_known)) for each in (self._listen, self._speak)]
        try:
            ended, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in both:
                task.cancel()
            await asyncio.gather(*both, return_exceptions=True)
        ended.pop().result()

    async def _listen(self, url: str, is_known: asyncio.Event) -> None:
        params, lines = {"name": self._offer.name, "boot": str(self._offer.boot)}, link.Lines()
        orders = self._context.client.read_stream(f"{url}/orders", params, link.SILENCE_SECONDS)
        async with aclosing(orders):
            async for chunk in orders:
                is_known.set()
                for line in lines.after(chunk):
                    self._obey(link.ORDER.validate_json(line))

    async def _speak(self, url: str, is_known: asyncio.Event) -> None:
        await is_known.wait()
        await self._context.client.write(f"{url}/replies", self._stream())
        log.debug("A proxy holds requests back, so replies go in many.")
        while True:
            await self._context.client.write(f"{url}/replies", await self._next_replies())

    async def _drop_everything(self) -> None:
        for task in self._preparing.values():
            task.cancel()
        await asyncio.gather(*self._preparing.values(), return_exceptions=True)
        await self._warm.close()
        self._unsent.clear()
        self._is_heard.clear()

    async def _stream(self) -> AsyncIterator[bytes]:
        """It ends only if it does not get through."""
        yield link.PING
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_BE_HEARD):
                await self._is_heard.wait()
        while self._is_heard.is_set():
            yield await self._next_replies()

    async def _next_replies(self) -> bytes:
        ping = asyncio.get_running_loop().call_later(link.PING_SECONDS, self._has_news.set)
        await self._has_news.wait()
        ping.cancel()
        self._warm.make_room()  # A model's size shows only once it is loaded.
        self._has_news.clear()
        lines, self._unsent = self._unsent, []
        return b"".join(lines) or link.PING

    def _send(self, reply: Reply) -> None:
        self._unsent.append(reply.line())
        self._has_news.set()
        if isinstance(reply, Began | Ended) and reply.id in self._read:
            self._read[reply.id].set()

    def _obey(self, order: Order) -> None:
        if isinstance(order, Load):
            self._prepare(order.id, self._load(order))
        elif isinstance(order, Heard):
            self._is_heard.set()
        elif isinstance(order, Keep):
            if process := self._warm.holder_of(order.id):
                process.models[order.id] = True
        elif isinstance(order, End):
            if process := self._warm.holder_of(order.id):
                process.end(order.id)
            elif task := self._preparing.get(order.id):
                task.cancel()
        elif isinstance(order, Predict) and order.files:
            self._prepare(order.id, self._fetch_rows(order))
        else:
            self._ask(order)

    def _ask(self, order: Predict | Recommend | Chat) -> None:
        if process := self._warm.holder_of(order.model):
            self._tell(process, order)
        else:
            self._send(failed(order.id, "unloaded", "The model has just been unloaded."))

    def _tell(self, process: WarmProcess, order: LocalLoad | Predict | Recommend | Chat) -> None:
        cores = self._context.machine.cores
        process.under_way.add(order.id)
        process.tell(order, threads=max(1, cores // 2) if self._is_training() else cores)

    def _prepare(self, exchange: int, work: Coroutine[None, None, None]) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._preparing[exchange], self._read[exchange]
            if not task.cancelled() and isinstance(fault := task.exception(), Exception):
                self._send(Ended(id=exchange, error=blame(fault, self._context.scratch_dir).error))

        self._read[exchange] = asyncio.Event()
        self._preparing[exchange] = asyncio.create_task(work)
        self._preparing[exchange].add_done_callback(forget)

    async def _load(self, order: Load) -> None:
        context = self._context
        with Fetcher(context) as fetch:
            metadata = await fetch.file(order.metadata)
            spec = await asyncio.to_thread(model_of, metadata)
            if spec.name == "custom" and not self._offer.allows_code:
                raise JobFailure("code_not_allowed", "This worker lacks --allow-code.")
            weights = await fetch.file(order.weights) if order.weights else None
            bundles = await fetch.files(order.bundles)
            size_bytes = order.weights.size_bytes if order.weights else 0
            process = await self._warm.process_for(order.process, order.device, size_bytes)
            process.start(spec, is_trusted=spec.name != "custom" and not bundles)
            process.models[order.id] = False
            local = LocalLoad(
                id=order.id,
                metadata=metadata,
                weights=weights,
                bundles=bundles,
                scratch_dir=process.scratch_dir,
                data_root=context.data_root,
                on_gpu=order.device is not None and context.machine.accelerator == "cuda",
            )
            self._tell(process, local)
            await self._read[order.id].wait()

    async def _fetch_rows(self, order: Predict) -> None:
        folder: Path = self._context.scratch_dir / f"rows-{secrets.token_hex(6)}"
        folder.mkdir()
        try:
            with Fetcher(self._context) as fetch:
                paths = {name: await fetch.once(file, folder) for name, file in order.files.items()}
            self._ask(LocalPredict(**dict(order), paths=paths))
            await self._read[order.id].wait()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
