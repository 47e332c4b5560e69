"""Runs the application on a socket until it is told to stop."""

import errno
import gc
import logging
import os
import socket
from types import FrameType

import uvicorn
from pydantic import ValidationError

from trainport.addresses import is_loopback
from trainport.concealment import conceal, conceal_but_keep
from trainport.keys import OWN_WORKER_VARIABLE
from trainport.settings import BUCKET_SECRETS, HUB_TOKENS, MLFLOW_SECRETS, ServiceSettings
from trainport_service.access.keyring import Keyring
from trainport_service.app import create_app
from trainport_service.database.opening import open_database
from trainport_service.errors import CannotStart
from trainport_service.mirror.backlog import Mirror
from trainport_service.runtime import Runtime

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 75
SHUTDOWN_GRACE_SECONDS = 1
# With 1,000 open streams a full collection stops all for 150 ms, and Python's own thresholds bring
# one every few seconds. These leave minutes between them.
_GC_THRESHOLDS = 700, 10, 200


def read_settings() -> ServiceSettings:
    try:
        return ServiceSettings()
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        flag = name.replace("_", "-")
        raise CannotStart(f"--{flag} (TRAINPORT_{name.upper()}): {error['msg']}.") from None


def serve(settings: ServiceSettings) -> None:
    conceal("TRAINPORT_DATABASE_URL")  # Under `up`, users' code runs as the same account.
    with open_database(settings) as database:
        runtime = Runtime(database, settings)
        conceal_but_keep(*BUCKET_SECRETS, *HUB_TOKENS, *MLFLOW_SECRETS)
        keyring = Keyring(runtime, os.environ.get(OWN_WORKER_VARIABLE))
        with _listen(settings.host, settings.port, is_open=keyring.is_open) as listener:
            _Server(runtime, keyring, listener).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, runtime: Runtime, keyring: Keyring, listener: socket.socket) -> None:
        app = create_app(runtime, keyring)
        if runtime.settings.mlflow_url:
            mirror = Mirror(runtime.settings)
            runtime.signals.listeners.append(mirror.note)
            runtime.keep_running(mirror.keep_up)
            app.state.metrics.sources.append(mirror.metrics)
        config = uvicorn.Config(
            app,
            loop="uvloop",  # It sets TCP_NODELAY on every socket that it accepts.
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(config)
        self._runtime = runtime
        self._address = listener.getsockname()[:2]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # Or every full collection stalls a request to look through the imports.
        gc.set_threshold(*_GC_THRESHOLDS)
        host, port = self._address
        logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.signals.close()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again at the end, and the exit code would not be 0.
        self.should_exit = True


def _listen(host: str, port: int, *, is_open: bool) -> socket.socket:
    if is_open and not is_loopback(host):
        raise CannotStart(
            f"It has no keys, so it is open to every caller and listens only on loopback, not on "
            f"{host!r}. First make one, with the same --data-dir or --database-url: `trainport "
            "keys create NAME --role admin`."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # A name for loopback is not looked up, since a resolver could answer with any address.
    address = "127.0.0.1" if is_loopback(host) and "localhost" in host.lower() else host
    try:
        return socket.create_server((address, port), family=family)  # Sets SO_REUSEADDR.
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is taken. Stop what listens there, or give another --port."
        else:
            message = f"{error.strerror}. Give another --host or --port."
        raise CannotStart(message) from None
    except TypeError:  # How `bind` refuses a name that it cannot encode.
        raise CannotStart(f"{host!r} is not a host name. Give another --host.") from None
