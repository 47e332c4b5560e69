"""On a worker's PYTHONPATH, this lets a job's tags look into its ranks or make them misbehave.

`spy:ACT` applies to every rank and `spy:ACT:N` to rank N, just before each training pass.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time


def record(inputs, passes):
    os.write(1, f"rows {inputs[0].flatten(1)[:, 0].tolist()}\n".encode())


def threads(inputs, passes):
    if passes % 200 == 0:
        print("threads", sys.modules["torch"].get_num_threads())


def imports(inputs, passes):
    print("imported", json.dumps(sorted(set(sys.modules) - PRELOADED)))


def environment(inputs, passes):
    print("environment", json.dumps(list(os.environ)), repr(os.environ["CUDA_VISIBLE_DEVICES"]))


def fail(inputs, passes):
    if passes == 3:
        raise ValueError("the spy says no")


def hang_here(inputs, passes):
    if passes == 3:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("hanging")
        # Through PyDLL the GIL stays held, as it does in a stuck kernel.
        while True:
            ctypes.PyDLL(None).sleep(3600)


def quit_quietly(inputs, passes):
    os._exit(0)


def detach(inputs, passes):
    if passes == 0:
        subprocess.run("setsid sleep 3600 & echo detached $!", shell=True, check=True)


def flood(inputs, passes):
    if passes == 0:
        for _ in range(15_000):
            os.write(1, b"\xff" + b"x" * 1000 + b"\n")
        os.write(1, b"10%\r50%\r100%\nthe very end\n")


def dawdle(inputs, passes):
    time.sleep(0.01)


PRELOADED = set()


def watch_ranks():
    rank = sys.modules.get("trainport_worker.programs.rank")
    if rank is None or PRELOADED:
        return
    PRELOADED.update(sys.modules)
    prepare = rank._prepare

    def prepare_and_watch(request, channel):
        loop = prepare(request, channel)
        tags = [tag.split(":")[1:] for tag in request.spec.tags if tag.startswith("spy:")]
        acts = [globals()[act] for act, *ranks in tags if ranks in ([], [str(request.rank)])]
        passes = 0

        def before_forward(module, inputs):
            nonlocal passes
            if module.training:
                for act in acts:
                    act(inputs, passes)
                passes += 1

        for replica in loop.strategy.module.modules():
            if acts and type(replica) is type(loop.strategy.model.module):
                replica.register_forward_pre_hook(before_forward)
        return loop

    rank._prepare = prepare_and_watch


os.register_at_fork(after_in_child=watch_ranks)
