"""Watches over an attempt's running ranks until there is an outcome."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from trainport.protocol import Assignment, Logged, Started
from trainport.script_spec import ResolvedScriptJob
from trainport_worker.agent.launcher import Group, Process
from trainport_worker.agent.outbox import Outbox
from trainport_worker.agent.outcome import ABANDONED, PendingOutcome
from trainport_worker.agent.peers import Peers
from trainport_worker.agent.uploads import Uploads
from trainport_worker.runtime.messages import (
    RANK_MESSAGE,
    STOPPED,
    Arrived,
    Beat,
    CheckpointWritten,
    Control,
    Finished,
    Joined,
    ProjectFrozen,
    RankMessage,
    Restored,
    encode,
    failure,
)
from trainport_worker.runtime.network import unreachable_message
from trainport_worker.runtime.output import capped_text

_TICK_SECONDS = 0.25
_STOP_GRACE_SECONDS = 10
_ECHO_GRACE_SECONDS = 2
_STACK_DUMP_SECONDS = 0.5
_JOIN_SECONDS = 60
_PARTING_SECONDS = 5


class Ranks:
    def __init__(
        self,
        assignment: Assignment,
        group: Group,
        outbox: Outbox,
        uploads: Uploads,
        peers: Peers,
        resumed_from: list[Path],
    ) -> None:
        self._assignment = assignment
        self._group = group
        self._outbox = outbox
        self._uploads = uploads
        self._peers = peers
        self._is_script = isinstance(assignment.spec, ResolvedScriptJob)
        # The one process that hosts a script speaks for all of this worker's ranks.
        self._ranks = assignment.ranks[: len(group.processes)]
        self._outcome = PendingOutcome(self._ranks)
        self._woken = asyncio.Event()
        self._control = Control(threads=0, stop=False)
        self._training = False
        self._timed_out = False
        self._busy = set(self._ranks)
        self._arrived: set[int] = set()
        self._joined: set[int] = set()
        self._restoring = set(self._ranks)
        self._resumed_from = resumed_from
        self._silent_seconds = 0.0
        self._longest_silence = 0.0

    def steer(self, control: Control) -> None:
        control = Control(
            threads=control.threads,
            stop=control.stop or self._timed_out or self._peers.any_stopping,
            meet_at=self._peers.meeting_point,
        )
        if control != self._control:
            if control.meet_at != self._control.meet_at:
                self._silent_seconds = 0.0
            self._control = control
            for process in self._group.processes:
                self._tell(process)
        self._woken.set()

    async def supervise(self) -> Finished:
        """Returns once no rank is left and all their output has been read."""
        async with asyncio.TaskGroup() as tasks:
            listeners = []
            for rank, process in zip(self._ranks, self._group.processes, strict=True):
                listeners.append(tasks.create_task(self._listen(rank, process)))
                tasks.create_task(self._copy_output(rank, process))
            tasks.create_task(self._watch_exits(listeners))
            finished = await self._await_outcome()
            await self._part_from_peers()
            await self._group.kill()
        if self._timed_out and finished.exit.outcome == "stopped" and not finished.peer_lost:
            seconds = self._assignment.spec.timeout_seconds
            message = f"The job has run for its timeout_seconds, {seconds:g}. Resume it to go on."
            timeout = failure("failed", "timeout", message)
            return timeout.model_copy(update={"artifacts": finished.artifacts})
        return finished

    async def _await_outcome(self) -> Finished:
        began = ticked = time.monotonic()
        seconds_left = self._assignment.seconds_left if self._assignment.node == 0 else None
        while self._outcome.decided is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
            now = time.monotonic()
            busy = bool(self._busy) or self._outbox.is_full
            self._peers.tell(busy=busy)
            # Counted in ticks, so that time for which the agent itself was frozen is no stall.
            if self._outcome.echo or not (busy or self._peers.any_busy):
                self._silent_seconds += min(now - ticked, 2 * _TICK_SECONDS)
            ticked = now
            if seconds_left is not None and now - began >= seconds_left and not self._timed_out:
                self._timed_out = True
                if self._is_script:  # Its ranks do not check in with each other.
                    self._peers.tell(stopping=True)
                self.steer(self._control)
            await self._judge()
        return self._outcome.decided

    async def _judge(self) -> None:
        stall_seconds = self._assignment.spec.stall_seconds
        # Only rank 0 beats, so on the other nodes silence means nothing.
        silence = self._silent_seconds if self._assignment.node == 0 else 0
        if self._peers.any_in("stalled"):
            self._outcome.decide(ABANDONED)
            await self._dump_stacks()
        elif self._peers.any_in("gone"):
            self._outcome.decide(self._outcome.echo or ABANDONED)
        elif self._outcome.echo:
            if self._silent_seconds > _ECHO_GRACE_SECONDS:
                self._outcome.decide(self._outcome.echo)
        elif self._control.stop:
            if not self._training or silence > max(_STOP_GRACE_SECONDS, 2 * self._longest_silence):
                self._outcome.decide(STOPPED)
        elif self._control.meet_at and self._joined != self._arrived:
            limit = min(_JOIN_SECONDS, stall_seconds or _JOIN_SECONDS)
            if self._silent_seconds > limit:
                trouble = f"The ranks at {self._peers.addresses} did not connect in {limit:g} s."
                message = unreachable_message(trouble)
                self._outcome.decide(failure("crashed", "unreachable", message))
        elif stall_seconds is not None and silence > stall_seconds:
            nothing = "The script printed nothing" if self._is_script else "No step ended"
            message = (
                f"{nothing} for {stall_seconds:g} s. Every rank's stack is in the log. "
                "If one step can take that long, raise stall_seconds."
            )
            self._outcome.decide(failure("failed", "stalled", message))
            self._peers.tell(phase="stalled")
            await self._dump_stacks()

    async def _dump_stacks(self) -> None:
        self._group.dump_stacks()
        await asyncio.sleep(_STACK_DUMP_SECONDS)

    async def _part_from_peers(self) -> None:
        """To kill the ranks too soon would break a peer's last exchange, or unwind its stack."""
        if self._peers.own.phase != "stalled":
            if not self._outcome.all_finished:
                self._peers.tell(phase="gone")
                return
            self._peers.tell(phase="done", busy=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                await self._peers.until_all_ended()

    def _tell(self, process: Process) -> None:
        if not process.requests.is_closing():
            process.requests.write(encode(self._control))

    async def _listen(self, rank: int, process: Process) -> None:
        with suppress(ConnectionError):
            async for line in process.messages:
                # A rank that is killed may leave half a line.
                if line.endswith(b"\n"):
                    self._hear(rank, process, RANK_MESSAGE.validate_json(line))
                    while self._resumed_from and not self._restoring:
                        await asyncio.to_thread(self._resumed_from.pop().unlink)
                    await self._outbox.room()

    def _hear(self, rank: int, process: Process, message: RankMessage) -> None:
        self._longest_silence = max(self._longest_silence, self._silent_seconds)
        self._silent_seconds = 0.0
        match message:
            case Beat(busy=True):
                self._busy.add(rank)
            case Beat():
                self._busy.discard(rank)
                if rank == self._ranks.start:
                    self._outcome.forget_oom_kills()
            case Arrived():
                self._arrived.add(rank)
                self._peers.tell(port=message.port or self._peers.own.port)
                if len(self._arrived) == len(self._ranks):
                    self._peers.tell(phase="arrived", busy=False)
                    self.steer(self._control)
            case Joined():
                self._joined.add(rank)
                # Only node 0 hears when training starts.
                self._training |= self._assignment.node > 0
                # The rank has read past its earlier orders.
                self._tell(process)
            case Restored():
                self._restoring.discard(rank)
            case CheckpointWritten():
                self._uploads.offer(message)
            case ProjectFrozen():
                self._uploads.offer_project(message.folder)
            case Finished():
                self._busy.discard(rank)
                self._outcome.hear(rank, message)
                self._woken.set()
            case _:
                self._training |= isinstance(message, Started)
                self._outbox.put(message)

    async def _copy_output(self, rank: int, process: Process) -> None:
        async for text in capped_text(process.output):
            self._outbox.put(Logged(rank=rank, text=text))

    async def _watch_exits(self, listeners: list[asyncio.Task[None]]) -> None:
        while exited := await self._group.next_exit():
            index, code = exited
            # Its last words may still be on their way.
            await asyncio.wait([listeners[index]], timeout=1)
            self._outcome.see_exit(self._ranks[index], code)
            self._woken.set()
        self._outcome.decide(failure("crashed", "crashed", "The ranks' parent process was killed."))
        self._woken.set()
