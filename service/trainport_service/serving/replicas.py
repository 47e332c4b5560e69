"""Has a worker load a model, and puts requests to it. They outlast the loss of the worker."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from trainport.link import Began, Chat, Ended, Keep, Load, Predict, Recommend, Reply
from trainport.protocol import MAX_CALL_SECONDS
from trainport.resources import JobError
from trainport_service.errors import Rejection
from trainport_service.jobs.results import METADATA, WEIGHTS
from trainport_service.runtime import Runtime
from trainport_service.serving import placing
from trainport_service.serving.links import LOST, Exchange, Link
from trainport_service.serving.state import Replica, Target
from trainport_service.worker_calls.asking import shutting_down

logger = logging.getLogger(__name__)

JOB_IDLE_SECONDS = 300
MAX_TRIES = 4
_OF_THE_WORKER = (LOST, "busy", "disk_full", "out_of_memory", "unloaded")
"""Why a load may fail on one worker and succeed on another."""


class Blamed(Exception):
    """The worker says that the request is at fault."""

    def __init__(self, error: JobError) -> None:
        super().__init__(error.message)
        self.code = error.code


def begin_loading(service: Runtime, target: Target) -> Replica:
    replicas = service.serving.replicas
    if (replica := replicas.get(target.key)) is None:
        replica = replicas[target.key] = Replica(target)
        replica.task = asyncio.create_task(_keep(service, replica))
        service.serving.announce()
    return replica


def unload(service: Runtime, replica: Replica) -> None:
    _forget(service, replica)
    replica.task.cancel()


@asynccontextmanager
async def warm(service: Runtime, target: Target) -> AsyncIterator[Replica]:
    """It stays for the block. A job's model, or a base model, stays for a while after it."""
    replica = begin_loading(service, target)
    replica.holders += 1
    try:
        if not replica.settled.is_set():
            async with in_time():
                await replica.settled.wait()
        if replica.failure:
            raise copy_of(replica.failure)
        if target.endpoint and not target.base:
            mark_as_endpoints(replica)
        yield replica
    finally:
        replica.holders -= 1
        if target.base or not target.endpoint:
            replica.kept_until = time.monotonic() + JOB_IDLE_SECONDS


def mark_as_endpoints(replica: Replica) -> None:
    if replica.link and replica.load_id and not replica.is_endpoints:
        replica.is_endpoints = True
        replica.link.send(Keep(id=replica.load_id))


async def ask(
    service: Runtime, target: Target, order: Callable[[Exchange, int], Predict | Recommend | Chat]
) -> AsyncGenerator[Reply]:
    """The replies, up to a good `Ended`. Each try calls `order` anew, with the model's id."""
    async with AsyncExitStack() as stack:
        has_crashed = False
        for _ in range(MAX_TRIES):
            async with warm(service, target) as replica:
                if not (replica.link and replica.load_id):
                    error = JobError(code="unloaded", message="The model lost its device.")
                    continue
                model = replica.load_id
                with replica.link.exchange(lambda own: order(own, model)) as exchange:  # noqa: B023
                    while not isinstance(reply := await _next(exchange), Ended):
                        yield reply
            if reply.error is None:
                yield reply
                return
            error = reply.error
            if service.signals.closed:
                raise shutting_down()
            if error.code == "crashed" and not has_crashed:
                # One at a time, lest the request that kills the process take the others again.
                has_crashed = True
                await stack.enter_async_context(service.serving.lock(target.key))
            elif error.code in ("invalid_input", "prompt_too_long"):
                raise Blamed(error)
            elif error.code not in (LOST, "unloaded"):
                break
    raise _rejection("predict", error)


@asynccontextmanager
async def in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(MAX_CALL_SECONDS):
            yield
    except TimeoutError:
        detail = f"No worker finished this in {MAX_CALL_SECONDS:g} s. Send less at a time."
        raise Rejection(504, "errand_timeout", detail) from None


def copy_of(rejection: Rejection) -> Rejection:
    """For each of those who are told of it, as an exception gathers their tracebacks."""
    return Rejection(rejection.status, rejection.code, rejection.detail)


async def _next(exchange: Exchange) -> Reply:
    async with in_time():
        return await exchange.replies.get()


async def _keep(service: Runtime, replica: Replica) -> None:
    """From the load to the unloading."""
    try:
        await _load_and_hold(service, replica)
    except Rejection as rejection:
        replica.failure = rejection
    except Exception:
        logger.exception("could not load the model of %s", replica.target.job_id)
        detail = "This is a fault in the service. Its log has the cause."
        replica.failure = Rejection(500, "internal_error", detail)
    finally:
        for awake in service.serving.awake.values():
            if replica.failure and awake.target.key == replica.target.key:
                awake.trouble, awake.troubled_at = replica.failure, time.monotonic()
        _forget(service, replica)


async def _load_and_hold(service: Runtime, replica: Replica) -> None:
    serving, target, refusals = service.serving, replica.target, dict[Link, Rejection]()
    while True:
        if target.device_of:
            link, replica.device = await placing.on_device(service, replica)
        else:
            link = await placing.on_cpu(service, replica, refusals)
        replica.link, replica.waits_for = link, None
        with link.exchange(partial(_load_order, replica)) as exchange:
            reply = await exchange.replies.get()
            if isinstance(reply, Began):
                replica.load_id = exchange.id
                replica.settled.set()
                serving.announce()
                reply = await exchange.replies.get()
                if isinstance(reply, Ended) and reply.error and reply.error.code == "unloaded":
                    # Loading it again at once would only push another out.
                    serving.awake = {
                        name: awake
                        for name, awake in serving.awake.items()
                        if awake.target.key != target.key
                    }
                return
        error = reply.error if isinstance(reply, Ended) else None
        error = error or JobError(code="crashed", message="It gave no reason.")
        refusals[link], replica.link = _rejection("load the model", error), None
        may_move = error.code == LOST or (error.code in _OF_THE_WORKER and not target.device_of)
        if not may_move or len(refusals) == MAX_TRIES:
            raise refusals[link]


def _load_order(replica: Replica, exchange: Exchange) -> Load:
    target = replica.target
    files = {
        name: exchange.offer(file.file_id, file.sha256, file.size_bytes)
        for name, file in target.files.items()
    }
    metadata, weights = files.pop(METADATA), files.pop(WEIGHTS)
    return Load(
        id=exchange.id,
        process=placing.process_of(target),
        metadata=metadata,
        weights=None if target.base else weights,
        bundles=files,
        device=replica.device,
    )


def _forget(service: Runtime, replica: Replica) -> None:
    if service.serving.replicas.get(replica.target.key) is replica:
        del service.serving.replicas[replica.target.key]
    replica.settled.set()
    service.serving.announce()


def _rejection(attempt: str, error: JobError) -> Rejection:
    if error.code == "busy":
        return Rejection(429, "busy", f"{error.message} Try later, or add a worker.")
    detail = f"The worker could not {attempt} ({error.code}): {error.message}"
    return Rejection(502, "errand_failed", detail)
