"""The faults. Each returns whether it hit, and one that found no target is tried again."""

import itertools
import re
import time
from contextlib import suppress

import psutil

from tests.chaos.jobs import MOST_DEVICES, placed_on
from tests.chaos.lab import LEASE_SECONDS, thaw
from tests.support import fake_gpus
from tests.support.cluster import is_alive, ranks_of, wait_until

WEIGHTS = {}
_AIM_SECONDS = 1
# safetensors writes under a temporary name.
_BEING_WRITTEN = re.compile(r"/scratch/[^/]+/(checkpoint-|\.tmp)")
_BEING_SENT = re.compile(r"/scratch/[^/]+/checkpoint-")
_BEING_STORED = re.compile(r"\.partial$")


def fault(weight):
    """Those that make a worker import torch again, which takes seconds, weigh least."""

    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


def draw_faults(random, kinds):
    """Each kind once, so that a short run has them all, and then by weight without end."""
    weights = [WEIGHTS[kind] for kind in kinds]
    yield from random.sample(kinds, len(kinds))
    while True:
        yield from random.sample(kinds, sum(weights), counts=weights)


@fault(weight=16)
def kill_rank(lab, random):
    return _kill(_pick(random, lab.ranks()))


@fault(weight=7)
def kill_supervisor(lab, random):
    rank = _pick(random, lab.ranks())
    return rank and _kill(rank.parent())


@fault(weight=1)
def kill_fork_server(lab, random):
    worker = _pick(random, lab.busy_workers())
    return worker and _kill(_pick(random, _process(worker).children()))


@fault(weight=1)
def kill_worker(lab, random):
    if worker := _pick(random, lab.busy_workers()):
        lab.doomed.add(worker)
        worker.kill()
    return worker


@fault(weight=1)
def terminate_worker(lab, random):
    if worker := _pick(random, lab.busy_workers()):
        lab.doomed.add(worker)
        worker.process.terminate()
    return worker


@fault(weight=2)
def kill_service(lab, random):
    if hit := lab.ranks():
        _restart_service(lab)
    return hit


@fault(weight=10)
def kill_rank_writing_checkpoint(lab, random):
    leaders = [rank for worker in lab.cluster.workers for rank in _leaders(worker)]
    return _kill(_catch(leaders, _BEING_WRITTEN))


@fault(weight=1)
def kill_worker_sending_checkpoint(lab, random):
    workers = {_process(worker): worker for worker in lab.busy_workers()}
    if caught := _catch(workers, _BEING_SENT):
        lab.doomed.add(workers[caught])
        workers[caught].kill()
    return caught


@fault(weight=2)
def kill_service_storing_file(lab, random):
    if caught := _catch([_process(lab.cluster.service)], _BEING_STORED):
        _restart_service(lab)
    return caught


@fault(weight=6)
def cut_while_storing_file(lab, random):
    if caught := _catch([_process(lab.cluster.service)], _BEING_STORED):
        lab.worker_proxy.cut()
        thaw(caught)
    return caught


@fault(weight=8)
def freeze_rank(lab, random):
    return _freeze(lab, _pick(random, lab.ranks()), random.uniform(0.2, 1.5 * LEASE_SECONDS))


@fault(weight=5)
def freeze_worker(lab, random):
    return _freeze_worker(lab, random, random.uniform(0.1, 0.5) * LEASE_SECONDS)


@fault(weight=3)
def freeze_worker_beyond_lease(lab, random):
    return _freeze_worker(lab, random, random.uniform(1.2, 1.6) * LEASE_SECONDS)


@fault(weight=3)
def freeze_service(lab, random):
    return _freeze_service(lab, random.uniform(0.1, 0.5) * LEASE_SECONDS)


@fault(weight=1)
def freeze_service_beyond_lease(lab, random):
    return _freeze_service(lab, random.uniform(1.2, 1.6) * LEASE_SECONDS)


@fault(weight=7)
def cut_workers_connections(lab, random):
    if hit := lab.busy_workers():
        lab.worker_proxy.cut()
    return hit


@fault(weight=4)
def cut_clients_connections(lab, random):
    if hit := lab.ranks():
        lab.reader_proxy.cut()
        lab.submitter_proxy.cut()
    return hit


@fault(weight=8)
def lose_replies_to_workers(lab, random):
    if hit := lab.busy_workers():
        proxy, count = lab.worker_proxy, random.randint(1, 3)
        total = proxy.replies_lost + count
        proxy.lose_replies(count)
        wait_until(lambda: proxy.replies_lost == total, "the workers' calls")
    return hit


@fault(weight=4)
def lose_reply_to_submit(lab, random):
    lost = lab.submitter_proxy.replies_lost
    lab.submitter_proxy.lose_replies(1)
    lab.submit()
    return lab.submitter_proxy.replies_lost > lost


@fault(weight=10)
def pause_and_resume_on_other_devices(lab, random):
    job = _pick(random, list(lab.submitter.jobs(status="running")))
    if not job:
        return False
    lab.submitter.pause(job.id)
    job = lab.submitter.wait(job.id, timeout=60)
    if job.status != "paused":
        return False
    others = [n for n in range(1, MOST_DEVICES + 1) if n != job.placement.world_size]
    lab.submitter.resume(job.id, **placed_on(random.choice(others), sharded=job.placement.sharded))
    # An earlier fault may have ended the attempt first, and then this one has not struck.
    return job.attempts[-1].end_reason == "paused"


@fault(weight=3)
def fill_disk(lab, random):
    """Until the worker has withdrawn, and its jobs have had time to run into it."""
    if not (worker := _pick(random, lab.busy_workers())):
        return False
    disk = lab.disks[worker]
    try:
        wait_until(lambda: disk.fill() or _shows(lab, worker, None), "the disk's problem")
        until = time.monotonic() + random.uniform(0.5, 4)
        wait_until(lambda: disk.fill() or time.monotonic() > until or not ranks_of(worker), "calm")
    finally:
        disk.free()
    return wait_until(lambda: not _shows(lab, worker, None), "the disk's return")


@fault(weight=3)
def break_gpu(lab, random):
    """Its jobs' ranks die with it."""
    if not (worker := _pick(random, lab.busy_workers())):
        return False
    index = random.randrange(MOST_DEVICES)
    lab.gpus[worker].set(random.choice([fake_gpus.LOST, fake_gpus.FILLED]), index)
    try:
        for rank in ranks_of(worker):
            with suppress(psutil.NoSuchProcess):
                _kill(rank)
        wait_until(lambda: _shows(lab, worker, f"cuda:{index}"), "the GPU's problem")
    finally:
        lab.gpus[worker].set(fake_gpus.SOUND, index)
    return wait_until(lambda: not _shows(lab, worker, f"cuda:{index}"), "the GPU's return")


def _shows(lab, worker, device):
    return any(problem.device == device for problem in lab.shown(worker).problems)


def _pick(random, targets):
    return random.choice(targets) if targets else None


def _process(program):
    return psutil.Process(program.process.pid)


def _leaders(worker):
    """Each attempt's rank 0, which its supervisor forks first."""
    for _, ranks in itertools.groupby(ranks_of(worker), psutil.Process.ppid):
        yield min(ranks, key=lambda rank: rank.pid)


def _is_awake(process):
    return process and is_alive(process) and process.status() != psutil.STATUS_STOPPED


def _kill(process):
    if hit := process and is_alive(process):
        process.kill()
    return hit


def _freeze(lab, process, seconds):
    if hit := _is_awake(process):
        lab.freeze(process, seconds)
    return hit


def _freeze_worker(lab, random, seconds):
    worker = _pick(random, lab.busy_workers())
    return worker and _freeze(lab, _process(worker), seconds)


def _freeze_service(lab, seconds):
    if hit := lab.ranks() and _freeze(lab, _process(lab.cluster.service), seconds):
        time.sleep(seconds)
    return hit


def _restart_service(lab):
    lab.cluster.service.kill()
    lab.cluster.start_service()


def _catch(processes, path_pattern):
    """One of the processes, stopped while it has such a file open; None if none was caught."""

    def has_it_open(process):
        return any(path_pattern.search(file.path) for file in process.open_files())

    deadline = time.monotonic() + _AIM_SECONDS
    for process in itertools.cycle(filter(_is_awake, processes)):
        # A process that is dying denies access to its descriptors.
        with suppress(psutil.Error):
            if has_it_open(process):
                process.suspend()
                while _is_awake(process):
                    time.sleep(0.001)
                if has_it_open(process):
                    return process
                thaw(process)
        if time.monotonic() > deadline:
            break
        time.sleep(0.0002)
    return None
