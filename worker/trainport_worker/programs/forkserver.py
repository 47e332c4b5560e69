"""Imports torch once, then forks a supervisor for each launch, so that no job waits for an import.

It must only import. Running as much as one optimizer step would wake CUDA or start threads, and
neither survives a fork. That is also why this is not multiprocessing's fork server, which hides a
failed preload and cannot put a subreaper above its children.
"""

import gc
import importlib
import os
import signal
import socket
import sys
from contextlib import suppress

from trainport_worker.programs.supervisor import supervise
from trainport_worker.runtime.launch import MAX_PROCESSES, Launch, exit_after

PRELOAD = [
    "trainport_worker.programs.rank",
    "trainport_worker.programs.calls",
    "trainport_worker.programs.serving.main",
    # The first optimizer would import this, which takes seconds.
    "torch._dynamo",
]


def serve(agent: socket.socket, *, for_hub: bool) -> None:
    # A signal to the whole service unit is the agent's to act on. This process ends with its pipe.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Looking for garbage takes a fifth of the imports' time.
    for module in PRELOAD:
        importlib.import_module(module)
    if for_hub:
        _preload_hub()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection in a fork would write to every object's page, and so copy them all.
    gc.freeze()
    gc.enable()
    agent.send(sys.modules["torch"].__version__.encode())
    while True:
        request, descriptors, _, _ = socket.recv_fds(agent, 2**20, 1 + 2 * MAX_PROCESSES)
        if not request:
            return
        if os.fork() == 0:
            agent.close()
            with exit_after():
                supervise(Launch.model_validate_json(request), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _preload_hub() -> None:
    cuda = sys.modules["torch"].cuda
    modules = ["transformers.models.auto.modeling_auto", "transformers.modeling_utils", "peft"]
    # Where there is a GPU, bitsandbytes asks CUDA about it at once.
    for module in [*modules, "timm", *["bitsandbytes"] * (not cuda.is_available())]:
        with suppress(Exception):  # The job that needs it will meet the same error, and report it.
            importlib.import_module(module)
    if cuda.is_initialized():  # No fork could use CUDA now, so begin again without these.
        os.set_inheritable(int(sys.argv[1]), True)
        os.execv(sys.executable, sys.orig_argv[:-1])


if __name__ == "__main__":
    with exit_after():
        serve(socket.socket(fileno=int(sys.argv[1])), for_hub="hub" in sys.argv[2:])
