"""Which jobs MLflow has yet to hear of, and the process that tells it of them one by one."""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from pydantic import TypeAdapter
from sqlmodel import Session, col, select

from trainport.extras import how_to_get, is_installed
from trainport.settings import BUCKET_SECRETS, HUB_TOKENS, ServiceSettings
from trainport_service.database.change import Change
from trainport_service.errors import CannotStart
from trainport_service.mirror.messages import Failed, Mirrored, Order
from trainport_service.runtime import Runtime
from trainport_service.signals import EVERYTHING, Topic
from trainport_service.tables import JobRow, MirrorRow

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1
MAX_PAUSE_SECONDS = 15
REFUSED_SECONDS = 60
_OLD_JOBS_PER_ROUND = 20
_REPLY: TypeAdapter[Mirrored | Failed] = TypeAdapter(Mirrored | Failed)


class Mirror:
    def __init__(self, settings: ServiceSettings) -> None:
        if not is_installed("mlflow"):
            raise CannotStart(f"--mlflow-url needs {how_to_get('mlflow', where='the service')}.")
        self._settings = settings
        self._place = f"{settings.mlflow_url} {settings.mlflow_experiment}"
        self._waiting: dict[str, float] = {}
        """Since when each has had news that MLflow lacks."""
        self._changed: dict[str, float] = {}
        """Those with news since they were last begun on. They pass the jobs that a search found."""
        self._refused: dict[str, float] = {}
        """When each may be tried again."""
        self._must_search = True
        self._outage: str | None = None

    def note(self, topics: Collection[Topic]) -> None:
        now = time.monotonic()
        self._must_search |= EVERYTHING in topics
        for kind, job_id in topics:
            if kind == "events":
                self._waiting.setdefault(job_id, now)
                self._changed.setdefault(job_id, now)

    def metrics(self) -> list[Metric]:
        now = time.monotonic()
        lag = now - min(self._waiting.values(), default=now)
        gauges = {
            "up": ("Whether the last call to MLflow was answered.", self._outage is None),
            "waiting_jobs": ("Jobs with news that MLflow lacks.", len(self._waiting)),
            "refused_jobs": ("Those of them that MLflow has refused.", len(self._refused)),
            "lag_seconds": ("How long the oldest such news has waited.", lag),
        }
        return [GaugeMetricFamily(f"trainport_mlflow_{n}", *gauge) for n, gauge in gauges.items()]

    async def keep_up(self, runtime: Runtime) -> None:
        self._must_search, pause = True, ROUND_SECONDS
        async with _child(self._settings) as child:
            while True:
                if self._must_search:
                    self._must_search = False
                    for job_id in await runtime.read(_behind, self._place):
                        self._waiting.setdefault(job_id, time.monotonic())
                has_more = await self._round(runtime, child)
                pause = min(2 * pause, MAX_PAUSE_SECONDS) if self._outage else ROUND_SECONDS
                await asyncio.sleep(0 if has_more and not self._outage else pause)

    async def _round(self, runtime: Runtime, child: asyncio.subprocess.Process) -> bool:
        """Returns whether it left old jobs for the next."""
        now, old = time.monotonic(), []
        for job_id in self._waiting:
            if job_id not in self._changed and self._refused.get(job_id, 0) <= now:
                old.append(job_id)
                if len(old) == _OLD_JOBS_PER_ROUND:
                    break
        changed = [job_id for job_id in self._changed if self._refused.get(job_id, 0) <= now]
        done: dict[str, Mirrored] = {}
        for job_id in changed + old:
            experiment_id = await runtime.glance(_experiment_of, self._place, job_id)
            self._changed.pop(job_id, None)
            reply = await self._ask(child, Order(job_id=job_id, experiment_id=experiment_id))
            self._conclude(job_id, reply)
            if isinstance(reply, Mirrored):
                done[job_id] = reply
            elif not reply.is_of_job:
                break
        if done:
            await runtime.write(_record, self._place, done)
        return len(old) == _OLD_JOBS_PER_ROUND

    async def _ask(self, child: asyncio.subprocess.Process, order: Order) -> Mirrored | Failed:
        assert child.stdin is not None
        assert child.stdout is not None
        if child.returncode is None:
            child.stdin.write(order.model_dump_json().encode() + b"\n")
        if not (line := await child.stdout.readline()):
            self._outage = f"The mirror's process ended with {await child.wait()}."
            self._refused[order.job_id] = time.monotonic() + REFUSED_SECONDS
            raise RuntimeError(self._outage)
        return _REPLY.validate_json(line)

    def _conclude(self, job_id: str, reply: Mirrored | Failed) -> None:
        outage = reply.cause if isinstance(reply, Failed) and not reply.is_of_job else None
        if outage and outage != self._outage:
            logger.error("jobs are not reaching MLflow, and will once it is mended: %s", outage)
        elif self._outage and not outage:
            logger.info("MLflow is back; catching up on %d jobs", len(self._waiting))
        self._outage = outage
        if isinstance(reply, Mirrored):
            self._refused.pop(job_id, None)
            del self._waiting[job_id]
            if job_id in self._changed:
                self._waiting[job_id] = self._changed[job_id]
        elif reply.is_of_job:
            if job_id not in self._refused:
                logger.error(
                    "MLflow refused %s, which is tried each minute: %s", job_id, reply.cause
                )
            self._refused[job_id] = time.monotonic() + REFUSED_SECONDS
        else:  # Behind the others, in case it is this job that MLflow fails on.
            self._changed[job_id] = self._changed.pop(job_id, self._waiting[job_id])


@asynccontextmanager
async def _child(settings: ServiceSettings) -> AsyncIterator[asyncio.subprocess.Process]:
    unused = ("TRAINPORT_", *BUCKET_SECRETS, *HUB_TOKENS)
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "trainport_service.mirror"),
        stdin=PIPE,
        stdout=PIPE,
        env={name: text for name, text in os.environ.items() if not name.startswith(unused)},
        start_new_session=True,
    )
    assert child.stdin is not None
    try:
        child.stdin.write(json.dumps(settings.model_dump(mode="json")).encode() + b"\n")
        yield child
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.communicate()


def _behind(session: Session, place: str) -> list[str]:
    """The jobs with events that were not mirrored, newest first, and those that were deleted."""
    is_current = (
        select(MirrorRow.job_id)
        .where(MirrorRow.job_id == JobRow.id, MirrorRow.event_id == JobRow.last_event_id)
        .where(MirrorRow.place == place)
    )
    jobs = select(JobRow.id).where(~is_current.exists()).order_by(col(JobRow.id).desc())
    exists = select(JobRow.id).where(JobRow.id == MirrorRow.job_id).exists()
    return [*session.exec(jobs), *session.exec(select(MirrorRow.job_id).where(~exists))]


def _experiment_of(session: Session, place: str, job_id: str) -> str | None:
    row = session.get(MirrorRow, job_id)
    return row.experiment_id if row and row.place == place else None


def _record(change: Change, place: str, done: dict[str, Mirrored]) -> None:
    for job_id, mirrored in done.items():
        if mirrored.event_id is not None:
            change.session.merge(MirrorRow(job_id=job_id, place=place, **mirrored.model_dump()))
        elif row := change.session.get(MirrorRow, job_id):
            change.session.delete(row)
