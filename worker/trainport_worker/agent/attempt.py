"""The life of one assignment on this worker: fetch, train, upload, report."""

import asyncio
import logging
import math
import shutil
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from trainport.kinds import STRATEGIES
from trainport.protocol import Assignment, Exited, NodeState, Released
from trainport.script_spec import ResolvedScriptJob
from trainport.spec import ResolvedSpec
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.fetching import Fetcher
from trainport_worker.agent.outbox import Outbox
from trainport_worker.agent.outcome import ABANDONED, blame
from trainport_worker.agent.peers import Peers
from trainport_worker.agent.ranks import Ranks
from trainport_worker.agent.replies import Revoked
from trainport_worker.agent.uploads import Uploads
from trainport_worker.runtime.messages import (
    STOPPED,
    Control,
    Finished,
    LocalFiles,
    Network,
    RankRequest,
    ScriptRequest,
    encode,
    failure,
)
from trainport_worker.runtime.network import find_network

log = logging.getLogger(__name__)

RANK_ENTRY = "trainport_worker.programs.rank:main"
SCRIPT_ENTRY = "trainport_worker.programs.scripts.host:main"


class Attempt:
    def __init__(
        self,
        assignment: Assignment,
        context: WorkerContext,
        *,
        allows_code: bool,
        on_change: Callable[[], None],
        on_news: Callable[[], None],
        announce_problems: Callable[[], Awaitable[None]],
        may_release: Callable[[], bool],
    ) -> None:
        """`on_change` is called when the attempt no longer needs its cores, and `on_news` when
        it has something to tell its other nodes. `announce_problems` returns once the service
        knows the worker's problems. `may_release` says whether another job may have the devices
        while this one's results are sent."""
        self.assignment = assignment
        self.peers = Peers(assignment, on_news)
        self.stopping = False
        self.needs_cores = True
        self.has_released = False
        self._context = context
        self._allows_code = allows_code
        self._on_change = on_change
        self._announce_problems = announce_problems
        self._may_release = may_release
        self._scratch = context.scratch_dir / assignment.id
        self._outbox = Outbox(context.client, assignment.id)
        self._uploads = Uploads(context.client, assignment.id, self._outbox)
        self._network: Network | None = None
        self._threads = 1
        self._ranks: Ranks | None = None
        self._preparing: asyncio.Task[LocalFiles] | None = None

    def use_cores(self, cores: int) -> None:
        self._threads = max(1, cores // len(self.assignment.ranks))
        self._steer()

    def stop(self) -> None:
        """End at the next step, with a checkpoint."""
        self.stopping = True
        self.peers.tell(stopping=True)
        self._steer()
        if self._preparing:
            self._preparing.cancel()

    def hear(self, nodes: list[NodeState]) -> None:
        self.peers.hear(nodes)
        self._steer()
        if self._preparing and self.peers.any_in("gone", "stalled"):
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
            exited = (
                await self._context.health.refusal(self.assignment.devices) or await self._try()
            )
            if exited.outcome in ("declined", "machine_fault"):
                # Or the service would give the job straight back to this worker.
                await self._announce_problems()
            self._outbox.put(exited)
            await self._outbox.flush()
            delivery.cancel()
        return exited

    async def _try(self) -> Exited:
        context = self._context
        try:
            exited = await self._train_and_upload()
        except ExceptionGroup as errors:
            if errors.subgroup(Revoked):
                raise
            # Unreported, the assignment would be handed to this worker again and again.
            exited = blame(errors, context.scratch_dir)
        held = self.assignment
        if self.has_released:  # They did their work, and a probe would wait for their next job.
            held = held.model_copy(update={"devices": []})
        return await context.health.diagnose(exited, held, self._scratch)

    async def _train_and_upload(self) -> Exited:
        async with self._uploads.tasks:
            with Fetcher(self._context, self._uploads.warn_of_bucket) as fetch:
                finished = await self._train(fetch)
            self._release_cores()
            # After an error, the devices are probed first.
            if finished.exit.error is None and self._may_release():
                self.has_released = True
                self._outbox.put(Released())
            if self.peers.own.phase == "done":
                self._uploads.skip_to_newest()
            artifacts = {path.name: path for path in finished.artifacts}
            if isinstance(self.assignment.spec, ResolvedScriptJob):
                # Not left to the host, so that they are kept however the script has ended.
                await self._uploads.gather_script_results(self._scratch, self.assignment.node)
            whole = await self._uploads.finish(artifacts, give_up=lambda: self.stopping)
        exited = finished.exit if whole or finished.exit.error else STOPPED.exit
        return exited.model_copy(update={"peer_lost": finished.peer_lost})

    async def _train(self, fetch: Fetcher) -> Finished:
        if self.assignment.spec.runs_code and not self._allows_code:
            message = "This worker runs no users' code. Start it with --allow-code."
            return failure("failed", "user_code", message)
        self._scratch.mkdir()
        if self.stopping:
            return STOPPED
        if self.peers.any_in("gone", "stalled"):
            return ABANDONED
        self._preparing = asyncio.create_task(self._fetch_files(fetch))
        try:
            await asyncio.wait([self._preparing])
        finally:
            self._preparing.cancel()
        if self._preparing.cancelled():
            return STOPPED if self.stopping else ABANDONED
        files = self._preparing.result()
        context, devices = self._context, self.assignment.devices
        spec, ranks = self.assignment.spec, self.assignment.ranks
        common = context.machine.environment(devices) | {"TMPDIR": str(self._scratch)}
        requests: Iterable[RankRequest | ScriptRequest]
        if isinstance(spec, ResolvedScriptJob):
            entry, environments = SCRIPT_ENTRY, [common]
            requests = [self._script_request(spec, files)]
        else:
            entry, environments = RANK_ENTRY, [common | self._identity(rank) for rank in ranks]
            requests = (self._request(spec, rank, files) for rank in ranks)
        for_hub = isinstance(spec, ResolvedSpec) and bool(spec.model.repo)
        launch = context.launcher.launch(
            entry, environments, with_credentials=not spec.runs_code, for_hub=for_hub
        )
        async with context.health.holding(devices), launch as group:
            for request, process in zip(requests, group.processes, strict=True):
                process.requests.write(encode(request))
            self._ranks = Ranks(
                self.assignment, group, self._outbox, self._uploads, self.peers, [*files.checkpoint]
            )
            self._steer()
            return await self._ranks.supervise()

    async def _fetch_files(self, fetch: Fetcher) -> LocalFiles:
        context = self._context
        if len(self.assignment.nodes) > 1:
            name = self.assignment.nodes[self.assignment.node].name
            self._network = await asyncio.to_thread(
                find_network, name, context.advertise_host, context.client.url.host
            )
            self.peers.tell(host=self._network.host)
        step, parts = await self._fetch_checkpoint(up_to=math.inf)
        while (agreed := await self.peers.agree_on_checkpoint(step)) != step:
            step, parts = await self._fetch_checkpoint(up_to=-1 if agreed is None else agreed)
        self.peers.require_common_network()
        return await fetch.job_files(self.assignment, parts)

    async def _fetch_checkpoint(self, up_to: float) -> tuple[int | None, list[Path]]:
        """The step and the parts of the newest one that is whole."""
        stored = [each for each in self.assignment.checkpoints if each.step <= up_to]
        download = self._context.client.download
        for index, checkpoint in enumerate(stored):
            paths = [
                self._scratch / f"resume-{n}.safetensors" for n in range(len(checkpoint.parts))
            ]
            async with asyncio.TaskGroup() as tasks:
                downloads = [
                    tasks.create_task(download(part, path, self._uploads.warn_of_bucket))
                    for part, path in zip(checkpoint.parts, paths, strict=True)
                ]
            if all(task.result() for task in downloads):
                return checkpoint.step, paths
            fallback = "the one before" if index + 1 < len(stored) else "the very beginning"
            self._outbox.warn(
                "checkpoint_damaged",
                f"The checkpoint of step {checkpoint.step} is damaged or missing, so the job goes "
                f"back to {fallback}. Check the service's disk or bucket.",
            )
        return None, []

    def _identity(self, rank: int) -> dict[str, str]:
        strategy = STRATEGIES[self.assignment.strategy]
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank - self.assignment.ranks.start),
            "WORLD_SIZE": str(strategy.ranks(self.assignment.all_devices)),
        }

    def _request(self, spec: ResolvedSpec, rank: int, files: LocalFiles) -> RankRequest:
        return RankRequest(
            job_id=self.assignment.job_id,
            spec=spec,
            strategy=self.assignment.strategy,
            accelerator=self._context.machine.accelerator,
            devices=self.assignment.all_devices,
            rank=rank,
            local_rank=rank - self.assignment.ranks.start,
            network=self._network,
            stop_after_epoch=self.assignment.stop_after_epoch,
            threads=self._threads,
            files=files,
            scratch_dir=self._scratch,
            datasets_dir=self._context.datasets_dir,
            data_root=self._context.data_root,
            cache=self._context.cache,
        )

    def _script_request(self, spec: ResolvedScriptJob, files: LocalFiles) -> ScriptRequest:
        assignment = self.assignment
        return ScriptRequest(
            job_id=assignment.job_id,
            attempt=assignment.attempt,
            spec=spec,
            env=assignment.env,
            strategy=assignment.strategy,
            nodes=len(assignment.nodes),
            node=assignment.node,
            ranks=list(assignment.ranks),
            network=self._network,
            threads=self._threads,
            files=files,
            last_checkpoint=max((each.step for each in assignment.checkpoints), default=0),
            scratch_dir=self._scratch,
            datasets_dir=self._context.datasets_dir,
            cache=self._context.cache,
        )

    def _steer(self) -> None:
        if self._ranks and self.needs_cores:
            self._ranks.steer(Control(threads=self._threads, stop=self.stopping))

    def _release_cores(self) -> None:
        self.needs_cores = False
        self._on_change()
