"""Follows a running script: passes on what it says, stores its checkpoints, and ends it."""

import asyncio
import faulthandler
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trainport.protocol import Logged
from trainport_worker.programs.scripts.endings import explain, has_lost_peer
from trainport_worker.programs.scripts.epochs import Epochs
from trainport_worker.programs.scripts.logged import EventFiles
from trainport_worker.programs.scripts.printed import LineReader, Reading
from trainport_worker.programs.scripts.rank import Rank
from trainport_worker.programs.scripts.saving import Saving, repeat
from trainport_worker.programs.scripts.snapshots import Snapshots
from trainport_worker.programs.scripts.steps import Steps
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import count_oom_kills
from trainport_worker.runtime.launch import DUMP_SIGNAL
from trainport_worker.runtime.messages import (
    STOPPED,
    SUCCEEDED,
    Beat,
    Control,
    Finished,
    ScriptRequest,
    failure,
)
from trainport_worker.runtime.output import capped_text

_TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_EVENT_FILES_SECONDS = 1
_LATE_ORDER_SECONDS = 2
_KILL_SECONDS = 5


class Watch:
    def __init__(
        self,
        request: ScriptRequest,
        channel: Channel,
        launcher: int,
        ranks: list[Rank],
        snapshots: Snapshots,
        saving: Saving,
        epochs: Epochs,
        event_files: EventFiles,
        *,
        hide: Callable[[str], str],
        tidy: Callable[[str], str],
    ) -> None:
        self._request = request
        self._channel = channel
        self._launcher = launcher
        self._ranks = ranks
        self._snapshots = snapshots
        self._saving = saving
        self._epochs = epochs
        position = epochs.position
        self._steps = Steps(position.curve, lambda: position.progress, channel.send)
        self._reading_files = asyncio.Lock()
        self._event_files = event_files
        self._hide = hide
        self._tidy = tidy
        self._told_to_stop = False
        self._launcher_ended = False
        self._beat_at = 0.0
        self._ending = asyncio.Event()
        self._cut_a_save_short = False
        self._oom_kills = count_oom_kills()

    async def run(self, reader: LineReader) -> Finished:
        faulthandler.unregister(DUMP_SIGNAL)
        asyncio.get_running_loop().add_signal_handler(DUMP_SIGNAL, self._dump_stacks)
        async with asyncio.TaskGroup() as tasks:
            for rank in self._ranks:
                if self._request.node == 0:
                    rank.on_line = partial(self._read, reader, rank.number)
                    rank.on_report = partial(self._take_report, rank.number)
                tasks.create_task(self._copy_output(rank.number, rank.listen()))
            if self._request.node == 0:
                tasks.create_task(self._store_checkpoints())
                tasks.create_task(self._follow_event_files())
            tasks.create_task(self._saving.run(self._ending, self._send_all_read))
            await self._until(lambda: self._told_to_stop or self._launcher_ended or self._failed())
            self._channel.send(Beat(busy=True))
            self._ending.set()
            await self._end_ranks()
            for rank in self._ranks:
                rank.close()
        if self._request.node == 0:
            await self._read_event_files(search=True)
        self._steps.send()
        self._epochs.send()
        self._saving.end()
        await self._store_last_checkpoint()
        return await self._outcome()

    def _read(self, reader: LineReader, rank: int, line: str) -> None:
        reading = reader.read(line, rank)
        self._epochs.take(rank, reading)
        self._steps.take_line(rank, reading)

    def _take_report(self, rank: int, reading: Reading) -> None:
        if reading.epoch is not None:
            self._epochs.take(rank, reading, is_printed=False)
        self._steps.take_report(rank, reading)

    async def _follow_event_files(self) -> None:
        read = partial(self._read_event_files, until=self._ending.is_set)
        await repeat(read, _EVENT_FILES_SECONDS, self._ending)

    async def _read_event_files(
        self, *, search: bool = False, until: Callable[[], bool] = lambda: False
    ) -> None:
        async with self._reading_files:
            has_more = True
            while has_more and not until():
                entries, has_more = await asyncio.to_thread(self._event_files.read, search=search)
                search = False
                for entry in entries:
                    self._steps.take(("logged", 0), entry)

    async def _copy_output(self, rank: int, output: asyncio.StreamReader) -> None:
        async for text in capped_text(output):
            self._channel.send(Logged(rank=rank, text=self._hide(text)))

    async def _store_checkpoints(self) -> None:
        every = wait = self._request.spec.checkpoint_every_seconds
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), wait)
                return
            if await asyncio.to_thread(self._snapshots.has_changed):
                await self._send_all_read()
            is_done = await asyncio.to_thread(self._snapshots.store, self._epochs.position)
            wait = every if is_done else min(every, _RETRY_SECONDS)

    async def _send_all_read(self) -> None:
        """A later attempt skips the epochs and steps that the stored files hold."""
        await self._read_event_files(until=self._ending.is_set)
        self._steps.send()
        self._epochs.send_if_whole()

    async def _store_last_checkpoint(self) -> None:
        if not self._snapshots.has_changed():
            return
        # A rank that died by a signal of someone else's may have been in the middle of a file.
        crashed = any((r.exit_code or 0) < 0 and not r.was_signalled for r in self._ranks)
        if self._request.node > 0:
            self._snapshots.warn(
                "checkpoint_skipped",
                "Only the first machine's checkpoint folder is stored. Let rank 0 save it all.",
            )
        elif self._cut_a_save_short or crashed:
            self._snapshots.warn(
                "checkpoint_skipped",
                "The script was killed and may have left half a file, so the last changes to its "
                "checkpoint folder were not stored.",
            )
        else:
            await asyncio.to_thread(self._snapshots.store, self._epochs.position)

    async def _until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not (holds := condition()) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
            self._look_around()
        return holds

    def _look_around(self) -> None:
        if line := self._channel.latest_line():
            self._told_to_stop |= Control.model_validate_json(line).stop
        if not self._launcher_ended:
            self._launcher_ended = os.waitpid(self._launcher, os.WNOHANG)[0] != 0
        if not self._ending.is_set() and any(r.heard_at > self._beat_at for r in self._ranks):
            self._beat_at = time.monotonic()
            self._channel.send(Beat())
        self._steps.send_if_settled()
        self._epochs.send_if_settled()

    def _failed(self) -> bool:
        return any(rank.exit_code and not rank.was_signalled for rank in self._ranks)

    def _all_gone(self) -> bool:
        return self._launcher_ended or not any(rank.is_running for rank in self._ranks)

    async def _end_ranks(self) -> None:
        grace = self._request.spec.script.grace_seconds
        if self._launcher_ended:
            await asyncio.sleep(_TICK_SECONDS)  # The shims' last words may be unread.
        if not self._all_gone():
            await self._saving.settle(grace, self._all_gone)
        if not await self._until(self._terminate_between_saves, grace):
            self._send_to_all(signal.SIGTERM)
        if not await self._until(self._all_gone, grace) or self._launcher_ended:
            self._send_to_all(signal.SIGKILL)
            await self._until(self._all_gone, _KILL_SECONDS)

    def _terminate_between_saves(self) -> bool:
        """Most scripts die of SIGTERM on the spot, which must not be halfway through a file."""
        if not self._all_gone() and any(r.is_running and not r.process for r in self._ranks):
            return False  # Not yet started.
        for rank in self._ranks:
            rank.signal(signal.SIGSTOP)
        if is_safe := not (self._is_saving() or self._saving.is_writing()):
            self._send_to_all(signal.SIGTERM)
        for rank in self._ranks:
            rank.signal(signal.SIGCONT)
        return is_safe

    def _is_saving(self) -> bool:
        running = [process for r in self._ranks if r.is_running for process in r.family()]
        return self._snapshots.is_being_written(running)

    def _send_to_all(self, number: int) -> None:
        if any(rank.is_running for rank in self._ranks):
            self._cut_a_save_short = self._is_saving()
            self._saving.look()
        for rank in self._ranks:
            rank.was_signalled |= rank.is_running
            rank.signal(number)

    def _dump_stacks(self) -> None:
        """Python's fault handler prints them as the script dies."""
        for rank in self._ranks:
            rank.signal(signal.SIGABRT)

    async def _outcome(self) -> Finished:
        ranks = self._ranks
        if all(rank.exit_code == 0 and not rank.was_signalled for rank in ranks):
            return SUCCEEDED
        # The order to stop may reach another machine first, and systemd signals every process.
        may_be_a_stop = all(
            rank.was_signalled or rank.exit_code in (0, -signal.SIGTERM) or has_lost_peer(rank)
            for rank in ranks
        )
        if may_be_a_stop and await self._until(lambda: self._told_to_stop, _LATE_ORDER_SECONDS):
            # As with any job, the first machine speaks for the whole.
            return STOPPED if self._request.node == 0 else SUCCEEDED
        if self._failed():
            return explain(ranks, self._tidy, oom_killed=count_oom_kills() > self._oom_kills)
        message = "The process that runs the script ended before the script did. See the log."
        return failure("crashed", "crashed", message)
