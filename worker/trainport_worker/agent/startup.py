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
from pathlib import Path

import httpx
from filelock import FileLock, Timeout
from pydantic import ValidationError

from trainport.concealment import conceal
from trainport.errors import TrainportError
from trainport.extras import is_installed
from trainport.files import atomic
from trainport.protocol import WorkerOffer
from trainport.refusal import Refusal
from trainport.settings import WorkerSettings
from trainport.version import __version__
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.devices import Machine, discover, host_memory_bytes
from trainport_worker.agent.health import Health
from trainport_worker.agent.launcher import ForkServerFailed, Launcher
from trainport_worker.agent.probes import probe_disk
from trainport_worker.agent.replies import KeyRefused
from trainport_worker.agent.sync import Agent
from trainport_worker.runtime.cache import Cache

log = logging.getLogger(__name__)

_FULL_DISK_RETRY_SECONDS = 2
_HEARTBEAT = "heartbeat"
_EXTRAS = ("huggingface", "llm", "onnx", "timm")


def main() -> int:
    logging.basicConfig(format="%(asctime)s worker %(levelname)s %(message)s")
    logging.getLogger("trainport_worker").setLevel(logging.INFO)
    try:
        if sys.platform != "linux":
            raise Refusal(sys.platform, "Workers need Linux. Run this one in a container or WSL.")
        settings = WorkerSettings()
        conceal("TRAINPORT_API_KEY")
        with suppress(asyncio.CancelledError, KeyboardInterrupt):
            _run_once_there_is_room(settings, discover(settings))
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


def _run_once_there_is_room(settings: WorkerSettings, machine: Machine) -> None:
    """A disk may be too full even for the worker's folders, or for what importing torch writes."""
    while True:
        try:
            with _own_folder(settings) as folder:
                return asyncio.run(_run(settings, machine, folder))
        except (OSError, ForkServerFailed):
            problem = probe_disk(settings.data_dir)
            if problem is None or problem.code != "disk_full":
                raise
        log.warning("Waiting to start. %s", problem.message)
        while probe_disk(settings.data_dir):
            time.sleep(_FULL_DISK_RETRY_SECONDS)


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
        cache = Cache(folder=cache_dir / "files", limit_bytes=settings.cache_limit)
        cache.make_room()
        # Release 0.1.0 kept these outside the cache's limit.
        for name in ("environments", "image-sets"):
            shutil.rmtree(cache_dir / name, ignore_errors=True)
        health = Health(machine, launcher, cache, folder / "scratch")
        health.meter.start()
        cleanup.callback(health.meter.stop)
        await health.check_at_start()
        for chore in (launcher.keep_warm(), health.watch_disk(), health.watch_gpus()):
            cleanup.callback(asyncio.create_task(chore).cancel)
        offer = WorkerOffer(
            name=settings.name,
            instance=_instance(folder),
            boot=boot,
            accelerator=machine.accelerator,
            devices=[device.offer for device in machine.devices],
            has_bf16=all(device.has_bf16 for device in machine.devices),
            memory_bytes=host_memory_bytes(),
            version=__version__,
            torch_version=launcher.torch_version,
            extras=list(filter(is_installed, _EXTRAS)),
            allows_code=settings.allow_code,
        )
        context = WorkerContext(
            machine,
            client,
            launcher,
            folder / "scratch",
            datasets_dir,
            settings.data_root,
            cache,
            health,
            warm_memory_bytes=settings.warm_memory or host_memory_bytes() // 2,
            advertise_host=settings.advertise_host,
        )
        agent = Agent(offer, context, settings.exit_when_idle, folder / _HEARTBEAT)
        await agent.run()


def _instance(folder: Path) -> str:
    path = folder / "instance"
    if path.exists():
        return path.read_text()
    instance = secrets.token_hex(16)
    # On a full disk it is lost, which only makes a restart wait for the lease to run out.
    with suppress(OSError), atomic(path) as partial:
        partial.write_text(instance)
    return instance
