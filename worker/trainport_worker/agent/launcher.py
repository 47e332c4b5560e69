"""The agent's end of the fork server, and of the processes that it starts."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainport.concealment import conceal
from trainport.settings import HUB_TOKENS
from trainport_worker.agent.credentials import split_environment
from trainport_worker.runtime.launch import DUMP_COMMAND, Launch

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 2**20
# OpenMP's default, 300,000, spins for milliseconds on a thread that a busy machine is not running.
# This many still bridge the gap from one operation to the next, which sleeping at once does not.
_SPINS_BEFORE_SLEEP = 30_000


class ForkServerFailed(Exception):
    pass


@dataclass(frozen=True)
class Process:
    messages: asyncio.StreamReader
    requests: asyncio.StreamWriter
    output: asyncio.StreamReader


class Group:
    """The processes of one launch, under their supervisor."""

    def __init__(self, supervisor: asyncio.StreamReader, commands: asyncio.StreamWriter) -> None:
        self.processes: list[Process] = []
        self._supervisor = supervisor
        self._commands = commands
        self._exits: asyncio.Queue[tuple[int, int] | None] = asyncio.Queue()
        self._started = asyncio.get_running_loop().create_future()
        self._listener = asyncio.create_task(self._listen())

    async def started(self) -> bool:
        return bool(await asyncio.shield(self._started))

    async def next_exit(self) -> tuple[int, int] | None:
        """The index and exit code of a process that ended by itself; None once all are gone."""
        return await self._exits.get()

    def dump_stacks(self) -> None:
        self._commands.write(DUMP_COMMAND)

    async def kill(self) -> None:
        """Returns when no process of the group is left."""
        with suppress(OSError):
            self._commands.write_eof()
        await asyncio.shield(self._listener)

    async def _listen(self) -> None:
        supervisor_pid = 0
        with suppress(ConnectionError):
            supervisor_pid = int(await self._supervisor.readline() or 0)
        self._started.set_result(supervisor_pid)
        with suppress(ConnectionError):
            async for line in self._supervisor:
                if line == b"\n":
                    supervisor_pid = 0
                    break
                index, code = map(int, line.split())
                self._exits.put_nowait((index, code))
        if supervisor_pid:
            # It has not said that the group is empty, so it may have been killed itself.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor_pid, signal.SIGKILL)
        self._exits.put_nowait(None)


class ForkServer:
    """It is started when it is first needed, and replaced if it dies."""

    def __init__(self, environment: dict[str, str], *arguments: str) -> None:
        self.torch_version = ""
        self._environment = environment
        self._arguments = arguments
        self._server: asyncio.subprocess.Process | None = None
        self._socket: socket.socket | None = None
        self._lock = asyncio.Lock()

    async def warm(self) -> socket.socket:
        async with self._lock:
            if self._socket is None or self._server is None or self._server.returncode is not None:
                await self.close()
                self._socket = await self._start_server()
            return self._socket

    async def keep_warm(self) -> None:
        while True:
            try:
                await self.warm()
            except ForkServerFailed as error:
                log.error("%s", error)
                await asyncio.sleep(5)
            if self._server and await self._server.wait():
                log.warning("The fork server died. Starting another.")

    async def give_up(self, connection: socket.socket) -> None:
        if connection is self._socket:
            await self.close()

    async def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
        if self._server:
            with suppress(ProcessLookupError):
                self._server.kill()
            await self._server.wait()

    async def _start_server(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ExitStack() as on_failure:
            on_failure.enter_context(ours)
            with theirs:
                self._server = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "trainport_worker.programs.forkserver"),
                    str(theirs.fileno()),
                    *self._arguments,
                    stdin=asyncio.subprocess.DEVNULL,
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            ours.setblocking(False)
            # It answers only once every import has succeeded.
            version = await asyncio.get_running_loop().sock_recv(ours, 200)
            if not version:
                raise ForkServerFailed(
                    "The fork server could not import torch and torchvision; its error is above. "
                    "Install a matching pair with pip."
                )
            self.torch_version = version.decode()
            on_failure.pop_all()
        return ours


class Launcher:
    """transformers takes seconds to import and slows every fork, so it has a server of its own."""

    def __init__(self, cache_dir: Path, temporary_dir: Path) -> None:
        """`temporary_dir` is for what imports leave behind when the server is killed."""
        self.spawn: bool | None = None
        """Whether CUDA needs a fresh process; None until a GPU has computed."""
        inherited, self._credentials = split_environment(os.environ)
        conceal(*self._credentials.keys() & HUB_TOKENS)
        environment = _fork_server_environment(inherited, cache_dir) | {
            "TMPDIR": str(temporary_dir)
        }
        self._plain, self._for_hub = ForkServer(environment), ForkServer(environment, "hub")

    def settle(self, *, spawn: bool) -> None:
        if spawn and not self.spawn:
            log.warning("A fork cannot use CUDA, so jobs will take seconds to start.")
        self.spawn = spawn

    @property
    def torch_version(self) -> str:
        return self._plain.torch_version

    async def warm(self) -> None:
        await self._plain.warm()

    async def keep_warm(self) -> None:
        await self._plain.keep_warm()

    async def close(self) -> None:
        for server in (self._plain, self._for_hub):
            await server.close()

    @asynccontextmanager
    async def launch(
        self,
        entry: str,
        environments: list[dict[str, str]],
        *,
        with_credentials: bool = False,
        for_hub: bool = False,
        spawn: bool | None = None,
    ) -> AsyncIterator[Group]:
        """Run a process for each environment. None of them outlives the block.

        `with_credentials` adds the operator's own, such as HF_TOKEN. It is not for users' code.
        """
        if with_credentials:
            environments = [self._credentials | environment for environment in environments]
        spawn = bool(self.spawn) if spawn is None else spawn
        request = Launch(entry=entry, environments=environments, spawn=spawn)
        server = self._for_hub if for_hub and not spawn else self._plain
        for _ in range(3):
            connection = await server.warm()
            with ExitStack() as our_ends:
                group = await _connect(connection, request, our_ends)
                try:
                    if await group.started():
                        yield group
                        return
                finally:
                    await group.kill()
            await server.give_up(connection)
        raise ForkServerFailed("The fork server could not start a process. Is memory short?")


async def _connect(server: socket.socket, request: Launch, our_ends: ExitStack) -> Group:
    with ExitStack() as their_ends:
        descriptors: list[int] = []

        async def open_socket() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            ours, theirs = socket.socketpair()
            descriptors.append(their_ends.enter_context(theirs).fileno())
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_LINE_BYTES)
            our_ends.callback(writer.close)
            return reader, writer

        async def open_pipe() -> asyncio.StreamReader:
            ours, theirs = os.pipe()
            descriptors.append(theirs)
            their_ends.callback(os.close, theirs)
            reader = asyncio.StreamReader()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(ours, "rb", buffering=0)
            )
            our_ends.callback(transport.close)
            return reader

        group = Group(*await open_socket())
        for _ in request.environments:
            group.processes.append(Process(*await open_socket(), await open_pipe()))
        # A dead server shows as a supervisor that never starts.
        with suppress(OSError):
            socket.send_fds(server, [request.model_dump_json().encode()], descriptors)
    return group


def _fork_server_environment(inherited: dict[str, str], cache_dir: Path) -> dict[str, str]:
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(cache_dir / "compiled")}
    # Huge pages make the first touch of a large tensor several times as quick.
    defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    if "OMP_WAIT_POLICY" not in inherited:
        defaults["GOMP_SPINCOUNT"] = str(_SPINS_BEFORE_SLEEP)
    return (
        defaults
        | inherited
        | {
            "PYTHONUNBUFFERED": "1",
            # NumPy and Arrow would start threads at import, and a fork copies none of them.
            "OPENBLAS_NUM_THREADS": "1",
            "JE_ARROW_MALLOC_CONF": "background_thread:false",
            # Lets an import ask `torch.cuda.is_available()` without waking CUDA.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
    )
