"""From settings to a running agent, or to one line that says why not."""

import asyncio
import hashlib
import logging
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
from filelock import FileLock, Timeout
from pydantic import ValidationError

from trainport.concealment import conceal
from trainport.errors import TrainportError
from trainport.files import atomic
from trainport.protocol import WorkerOffer
from trainport.refusal import Refusal
from trainport.settings import WorkerSettings
from trainport.version import __version__
from trainport_worker.agent.client import KeyRefused, ServiceClient
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.devices import Machine, discover
from trainport_worker.agent.launcher import ForkServerFailed, Launcher
from trainport_worker.agent.sync import Agent
from trainport_worker.runtime.cache import Cache

log = logging.getLogger(__name__)

_PROBE_ENTRY = "trainport_worker.programs.probe:probe_cuda"
_PROBE_SECONDS = 120
_HEARTBEAT = "heartbeat"
_EXTRAS = {"huggingface": ["transformers"], "onnx": ["onnx", "onnxscript", "onnxruntime"]}


def main() -> int:
    logging.basicConfig(format="%(asctime)s worker %(levelname)s %(message)s")
    logging.getLogger("trainport_worker").setLevel(logging.INFO)
    try:
        if sys.platform != "linux":
            raise Refusal(sys.platform, "Workers need Linux. Run this one in a container or WSL.")
        settings = WorkerSettings()
        conceal("TRAINPORT_API_KEY")
        machine = discover(settings)
        with _own_folder(settings) as folder, suppress(asyncio.CancelledError):
            asyncio.run(_run(settings, machine, folder))
    except ValidationError as error:
        first = error.errors()[0]
        log.error("--%s: %s.", str(first["loc"][0]).replace("_", "-"), first["msg"])
    except httpx.InvalidURL as error:
        log.error("--url: %s.", error)
    except OSError as error:
        log.error("%s. Choose a --data-dir and a --datasets-dir that can be written to.", error)
    except (Refusal, ForkServerFailed, KeyRefused, TrainportError) as error:
        log.error("%s", error)
    else:
        return 0
    return 2


@contextmanager
def _own_folder(settings: WorkerSettings) -> Iterator[Path]:
    """The folder of the worker with this name. Only the caches are shared with other workers."""
    folder = settings.data_dir / "workers" / hashlib.sha256(settings.name.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Refusal(
            "--name", f"A worker named {settings.name!r} already runs here. Give another name."
        ) from None
    try:
        for name in ("scratch", "tmp"):
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        (folder / _HEARTBEAT).unlink(missing_ok=True)
        yield folder
    finally:
        lock.release()


async def _run(settings: WorkerSettings, machine: Machine, folder: Path) -> None:
    boot = time.time_ns()
    agent: Agent | None = None
    task = asyncio.current_task()

    def on_signal() -> None:
        if agent and not agent.leaving:
            log.info("Handing the jobs back. Signal again to quit at once.")
            agent.leave()
        elif task:
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)

    cache_dir = settings.data_dir / "cache"
    datasets_dir = settings.datasets_dir or settings.data_dir / "torchvision"
    async with AsyncExitStack() as cleanup:
        key = settings.api_key.get_secret_value() if settings.api_key else None
        client, launcher = ServiceClient(settings.url, key), Launcher(cache_dir, folder / "tmp")
        cleanup.push_async_callback(client.close)
        cleanup.push_async_callback(launcher.close)
        await launcher.warm()
        if machine.accelerator == "cuda":
            await _choose_how_to_start(launcher, machine)
        cleanup.callback(asyncio.create_task(launcher.keep_warm()).cancel)
        offer = WorkerOffer(
            name=settings.name,
            instance=_instance(folder),
            boot=boot,
            accelerator=machine.accelerator,
            devices=[device.offer for device in machine.devices],
            has_bf16=all(device.has_bf16 for device in machine.devices),
            version=__version__,
            torch_version=launcher.torch_version,
            extras=[name for name, needs in _EXTRAS.items() if all(map(find_spec, needs))],
            allows_code=settings.allow_code,
        )
        cache = Cache(folder=cache_dir / "files", limit_bytes=settings.cache_limit)
        cache.make_room()
        context = WorkerContext(
            machine,
            client,
            launcher,
            folder / "scratch",
            datasets_dir,
            settings.data_root,
            cache,
            advertise_host=settings.advertise_host,
        )
        agent = Agent(offer, context, settings.exit_when_idle, folder / _HEARTBEAT)
        await agent.run()


async def _choose_how_to_start(launcher: Launcher, machine: Machine) -> None:
    """Fork if a fork can use CUDA, and else spawn."""
    complaint = await _probe(launcher, machine)
    if complaint:
        log.warning("A fork cannot use CUDA, so jobs will take seconds to start: %s", complaint)
        launcher.spawn = True
        complaint = await _probe(launcher, machine)
    if complaint:
        raise Refusal(
            "GPUs",
            f"torch {launcher.torch_version} cannot use them: {complaint} Install a build of "
            "torch that suits the driver, or use --cpu-devices.",
        )


async def _probe(launcher: Launcher, machine: Machine) -> str | None:
    async with launcher.launch(_PROBE_ENTRY, [machine.environment([0])]) as group:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                output = await group.processes[0].output.read()
                if await group.next_exit() == (0, 0):
                    return None
        except TimeoutError:
            return f"No answer in {_PROBE_SECONDS} s."
    return output.decode(errors="replace").strip().rpartition("\n")[2] or "It crashed."


def _instance(folder: Path) -> str:
    path = folder / "instance"
    if not path.exists():
        with atomic(path) as partial:
            partial.write_text(secrets.token_hex(16))
    return path.read_text()
