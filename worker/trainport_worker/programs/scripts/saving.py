"""The host's part in keeping the project folder: it picks the moments, and notes how it ended."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psutil

from trainport_worker.programs.scripts.epochs import Epochs
from trainport_worker.programs.scripts.folders import Listing, Omissions
from trainport_worker.programs.scripts.project import (
    ENDING_FILE,
    LEDGER_FILE,
    Ending,
    Project,
    content_in,
    read_ledger,
)
from trainport_worker.programs.scripts.rank import Rank
from trainport_worker.programs.scripts.saves import (
    QUIET_NS,
    is_log,
    open_for_writing,
    save_of,
    unfinished_folders,
)
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import disk_full_message, is_disk_full
from trainport_worker.runtime.messages import ProjectFrozen, ScriptRequest

_LOOK_SECONDS = 1
_PATIENCE_SECONDS = 3
_FULL_BYTES = 16 * 2**20
_LARGE_LOGS_BYTES = 16 * 2**20

Step = Callable[[], Awaitable[None]]


class Saving:
    def __init__(
        self,
        request: ScriptRequest,
        channel: Channel,
        project: Project,
        ranks: list[Rank],
        epochs: Epochs,
    ) -> None:
        self._request = request
        self._channel = channel
        self._project = project
        self._ranks = ranks
        self._epochs = epochs
        self._frozen = request.scratch_dir / "frozen"
        self._ending = Ending()
        self._has_missed_a_look = False
        self._warned: set[str] = set()

    async def run(self, ending: asyncio.Event, before_storing: Step) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat(self._look_in_passing, _LOOK_SECONDS, ending))
            if self._request.node == 0:
                every = self._request.spec.checkpoint_every_seconds
                tasks.create_task(
                    repeat(lambda: self._store(ending, before_storing), every, ending)
                )

    async def settle(self, seconds: float, give_up: Callable[[], bool]) -> Listing:
        """Waits a little for a moment between two saves, and returns what is there then."""
        deadline = time.monotonic() + min(_PATIENCE_SECONDS, seconds)
        while True:
            written = await asyncio.to_thread(self._project.written, Omissions())
            logs = {name for name, is_one in self._open_files().items() if is_one}
            saved = (f for name, f in written.items() if not is_log(name) and name not in logs)
            newest_ns = max((facts.st_mtime_ns for facts in saved), default=0)
            is_quiet = not 0 <= time.time_ns() - newest_ns < QUIET_NS
            if is_quiet or give_up() or time.monotonic() > deadline:
                return written
            await asyncio.sleep(0.2)

    def is_writing(self) -> bool:
        """A file that lies open and idle is not worth waiting for."""
        for name, is_one in self._open_files().items():
            with suppress(OSError):
                idle_ns = time.time_ns() - (self._project.ledger.root / name).stat().st_mtime_ns
                if not is_one and self._project.is_kept(name) is not None and idle_ns < QUIET_NS:
                    return True
        return False

    def look(self) -> None:
        """Also just before a signal. After any death, only what this saw closed can be trusted."""
        ending = Ending(at_ns=time.time_ns(), open_files=self._open_files())
        self._has_missed_a_look = self._has_lost_a_rank()
        if not self._has_missed_a_look:
            self._note(ending)

    def end(self) -> None:
        ranks = self._ranks
        if all(rank.exit_code == 0 and not rank.was_signalled for rank in ranks):
            self._note(Ending(how="succeeded"))
        elif shutil.disk_usage(self._request.scratch_dir).free < _FULL_BYTES:
            self._note(Ending())  # Any of its last writes may have failed.
        elif self._has_lost_a_rank() or any(rank.is_running for rank in ranks):
            self._note(self._ending)
        elif any(rank.was_signalled for rank in ranks):
            how = "unknown" if self._has_missed_a_look else "signalled"
            self._note(self._ending.model_copy(update={"how": how}))
        else:
            self._note(Ending(how="exited"))

    async def _look_in_passing(self) -> None:
        self.look()

    def _note(self, ending: Ending) -> None:
        position = self._epochs.position.model_dump_json()
        self._ending = ending.model_copy(update={"position": position})
        path = self._request.scratch_dir / ENDING_FILE
        with suppress(OSError):
            path.with_suffix(".new").write_text(self._ending.model_dump_json(), encoding="utf-8")
            path.with_suffix(".new").replace(path)

    def _open_files(self) -> dict[str, bool]:
        processes = (each for rank in self._ranks if rank.is_running for each in rank.family())
        found = open_for_writing(processes, self._project.ledger.root)
        return {name: is_one for name, is_one in found.items() if name.isprintable()}

    async def _store(self, ending: asyncio.Event, before_storing: Step) -> None:
        if self._frozen.exists():  # The agent is still sending the one before.
            return
        try:
            written = await self.settle(_PATIENCE_SECONDS, ending.is_set)
            if ending.is_set() or not written:
                return
            self._project.ledger = await asyncio.to_thread(read_ledger, self._request.scratch_dir)
            if not self._is_worth_storing(written):
                return
            await before_storing()
            position = self._epochs.position.model_dump_json()
            await asyncio.to_thread(self._freeze, written, position)
        except OSError as error:
            await asyncio.to_thread(shutil.rmtree, self._frozen, ignore_errors=True)
            cause = disk_full_message(self._frozen) if is_disk_full(error) else error.strerror
            self._warn("checkpoint_skipped", f"The project folder was not stored. {cause}")

    def _is_worth_storing(self, written: Listing) -> bool:
        """A large log is not sent again and again for its own sake."""
        changed = self._project.changed(written)
        is_small = sum(written[name].st_size for name in changed) < _LARGE_LOGS_BYTES
        return bool(changed) and (is_small or not all(map(is_log, changed)))

    def _freeze(self, written: Listing, position: str) -> None:
        project, omissions = self._project, Omissions()
        # After the listing: a file that is closed now, and still as it was listed, is whole.
        open_files = self._open_files()
        if self._has_lost_a_rank() or any(rank.was_signalled for rank in self._ranks):
            return  # A death closes files, whole or not.
        logs = {name for name, is_one in open_files.items() if is_one}
        unfinished = unfinished_folders(written, project.ledger.files, time.time_ns())
        unfinished |= set(map(save_of, open_files.keys() - logs))
        self._frozen.mkdir()
        version = project.version(written, unfinished, omissions, freeze_in=self._frozen, logs=logs)
        for message in omissions.messages():
            self._warn("output_skipped", message)
        if version.stamps == project.ledger.stamps:
            shutil.rmtree(self._frozen)
            return
        project.add_position(version, position, self._frozen)
        for sha256, path in version.sources.items():
            path.replace(content_in(self._frozen, sha256))
        ledger = project.ledger.model_copy(
            update={"files": version.files, "stamps": version.stamps}
        )
        (self._frozen / LEDGER_FILE).write_text(ledger.model_dump_json(), encoding="utf-8")
        self._channel.send(ProjectFrozen(folder=self._frozen))

    def _has_lost_a_rank(self) -> bool:
        """One has died by someone else's signal, or has ended and the news is on its way."""
        if any((rank.exit_code or 0) < 0 and not rank.was_signalled for rank in self._ranks):
            return True
        running = (rank.process for rank in self._ranks if rank.is_running and rank.process)
        try:
            return any(process.status() == psutil.STATUS_ZOMBIE for process in running)
        except psutil.Error:
            return True

    def _warn(self, code: str, message: str) -> None:
        """Once, since the same cause comes up with every version."""
        if code not in self._warned:
            self._warned.add(code)
            self._channel.warn(code, message)


async def repeat(work: Step, seconds: float, until: asyncio.Event) -> None:
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(until.wait(), seconds)
            return
        await work()
