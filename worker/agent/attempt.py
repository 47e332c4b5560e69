"""The life of one assignment on this worker: fetch, train, upload, report."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from trainport.protocol import Assignment, Exited
from worker.agent.fetching import Fetcher
from worker.agent.link import Revoked
from worker.agent.outbox import Outbox
from worker.agent.ranks import STOPPED, Ranks
from worker.agent.site import Site
from worker.agent.uploads import Uploads
from worker.agent.verdict import blame, failure
from worker.messages import Control, Finished, LocalFiles, RankOrder, encode

log = logging.getLogger(__name__)

RANK_ENTRY = "worker.training.rank:main"


class Attempt:
    def __init__(
        self, assignment: Assignment, site: Site, on_change: Callable[[], None], allows_code: bool
    ) -> None:
        """`on_change` is called when the attempt no longer needs its cores."""
        self.assignment = assignment
        self.stopping = False
        self.needs_cores = True
        self._site = site
        self._allows_code = allows_code
        self._on_change = on_change
        self._scratch = site.scratch_dir / assignment.id
        self._outbox = Outbox(site.link, assignment.id)
        self._uploads = Uploads(site.link, assignment.id, self._outbox)
        self._rank_count = len(assignment.devices) if assignment.strategy == "ddp" else 1
        self._threads = 1
        self._ranks: Ranks | None = None
        self._preparing: asyncio.Task[LocalFiles] | None = None

    def use_cores(self, cores: int) -> None:
        self._threads = max(1, cores // self._rank_count)
        self._steer()

    def stop(self) -> None:
        """End at the next step, with a checkpoint."""
        self.stopping = True
        self._steer()
        if self._preparing:
            self._preparing.cancel()

    async def run(self) -> None:
        """Cancelling this kills the ranks and reports nothing."""
        label = f"{self.assignment.job_id}, attempt {self.assignment.attempt}"
        log.info("%s: starting on devices %s", label, self.assignment.devices)
        try:
            exited = await self._run_and_report()
            log.info("%s: %s", label, exited.error.code if exited.error else exited.outcome)
        except* Revoked:
            log.warning("%s: no longer ours, so its ranks were killed", label)
        finally:
            self._release_cores()
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    async def _run_and_report(self) -> Exited:
        async with asyncio.TaskGroup() as tasks:
            delivery = tasks.create_task(self._outbox.deliver())
            try:
                exited = await self._train_and_upload()
            except ExceptionGroup as errors:
                if errors.subgroup(Revoked):
                    raise
                # Unreported, the assignment would be handed to this worker again and again.
                exited = blame(errors, self._site.scratch_dir)
            self._outbox.put(exited)
            await self._outbox.flush()
            delivery.cancel()
        return exited

    async def _train_and_upload(self) -> Exited:
        async with asyncio.TaskGroup() as tasks:
            sender = tasks.create_task(self._uploads.send_checkpoints())
            with Fetcher(self._site) as fetch:
                finished = await self._train(fetch)
            self._release_cores()
            whole = await self._uploads.finish(finished.artifacts, give_up=lambda: self.stopping)
            sender.cancel()
        return finished.exit if whole or finished.exit.error else STOPPED.exit

    async def _train(self, fetch: Fetcher) -> Finished:
        if self.assignment.spec.runs_code and not self._allows_code:
            message = "This worker runs no users' code. Start it with --allow-code."
            return failure("failed", "user_code", message)
        self._scratch.mkdir()
        if self.stopping:
            return STOPPED
        self._preparing = asyncio.create_task(self._fetch_files(fetch))
        try:
            await asyncio.wait([self._preparing])
        finally:
            self._preparing.cancel()
        if self._preparing.cancelled():
            return STOPPED
        files = self._preparing.result()
        site, devices = self._site, self.assignment.devices
        environments = [self._environment(rank) for rank in range(self._rank_count)]
        trusted = not self.assignment.spec.runs_code
        launch = site.launcher.launch(RANK_ENTRY, environments, with_credentials=trusted)
        async with site.holding(devices), launch as group:
            for rank, process in enumerate(group.processes):
                process.orders.write(encode(self._order(rank, files)))
            self._ranks = Ranks(self.assignment, group, self._outbox, self._uploads)
            self._steer()
            return await self._ranks.supervise()

    async def _fetch_files(self, fetch: Fetcher) -> LocalFiles:
        return await fetch.job_files(self.assignment, await self._fetch_checkpoint())

    async def _fetch_checkpoint(self) -> Path | None:
        path = self._scratch / "resume.safetensors"
        stored = self.assignment.checkpoints
        for index, checkpoint in enumerate(stored):
            if await self._site.link.download(checkpoint, path):
                return path
            fallback = "the one before" if index + 1 < len(stored) else "the very beginning"
            self._outbox.warn(
                "checkpoint_damaged",
                f"The checkpoint of step {checkpoint.step} is damaged or missing, so the job goes "
                f"back to {fallback}. Check the service's disk.",
            )
        return None

    def _environment(self, rank: int) -> dict[str, str]:
        return self._site.machine.environment(self.assignment.devices) | {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(self._rank_count),
            "TMPDIR": str(self._scratch),
        }

    def _order(self, rank: int, files: LocalFiles) -> RankOrder:
        return RankOrder(
            job_id=self.assignment.job_id,
            spec=self.assignment.spec,
            strategy=self.assignment.strategy,
            accelerator=self._site.machine.accelerator,
            devices=len(self.assignment.devices),
            rank=rank,
            local_rank=rank,
            threads=self._threads,
            files=files,
            scratch_dir=self._scratch,
            datasets_dir=self._site.datasets_dir,
            data_root=self._site.data_root,
            cache=self._site.cache,
        )

    def _steer(self) -> None:
        if self._ranks and self.needs_cores:
            self._ranks.steer(Control(threads=self._threads, stop=self.stopping))

    def _release_cores(self) -> None:
        self.needs_cores = False
        self._on_change()
