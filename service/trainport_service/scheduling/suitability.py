"""Which workers could run a job if they were idle, or why there are none."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trainport.extras import how_to_get
from trainport.memory import in_words
from trainport.refusal import suggest
from trainport.spec import Accelerator
from trainport.version import OTHER_RELEASE, __version__
from trainport_service.scheduling.model import Demand, KnownWorker
from trainport_service.scheduling.room import not_shrunk_too_far, with_room

Pool = list[KnownWorker]
"""Workers that can run a job, and do so together."""

_NAMES_SHOWN = 5


def suitable(demand: Demand, known: Sequence[KnownWorker]) -> list[Pool] | str:
    online = [worker for worker in known if worker.status == "online" and worker.size]
    kind = _kind(demand, [w for w in known if (w.size or w.serving) and not w.long_gone])
    pools = _pools(demand, kind, [worker for worker in online if worker.id not in demand.avoid])
    if isinstance(pools, str) and demand.avoid:
        # Back to a disk that was too small only if no other worker is to be waited for.
        others = [w for w in known if w.id not in demand.avoid and not w.long_gone]
        if isinstance(_pools(demand, kind, [replace(w, withdrawn={}) for w in others]), str):
            pools = _pools(demand, kind, online)
        else:
            known = others
    if isinstance(pools, str):
        return _with_prospects(pools, demand, kind, known) + _outdated(known) if known else pools
    # One that has yet to answer has counted so far, or a quicker CPU would take a GPU's job.
    sure = [[w for w in pool if all(map(w.sees.get, demand.folders))] for pool in pools]
    demand = not_shrunk_too_far(demand, sure)
    return [pool for pool in sure if _is_enough(demand, pool)] or (
        "Waiting for the workers to look for the data under their --data-root."
    )


def _with_prospects(
    reason: str, demand: Demand, kind: Accelerator, known: Sequence[KnownWorker]
) -> str:
    """Adds the workers that would do if they came back or recovered."""
    sound = [replace(worker, withdrawn={}) for worker in known]
    online = [worker for worker in sound if worker.status == "online"]
    for any_kind in (kind, _kind(demand, sound), "cpu" if demand.accelerator == "auto" else kind):
        if not isinstance(recovered := _pools(demand, any_kind, online), str):
            ids = {worker.id for pool in recovered for worker in pool}
            if names := [name for w in known if w.id in ids for name in w.serving.values()]:
                return f"Waiting for an endpoint to fall idle or be deleted: {_listed(names)}."
            if troubles := [_trouble(w) for w in known if w.id in ids and w.withdrawn]:
                return f"Waiting for {_listed(troubles)} to recover. See `trainport workers`."
    for any_kind in (kind, _kind(demand, sound)):
        if not isinstance(later := _pools(demand, any_kind, sound), str):
            away = [f"{w.name} ({w.status})" for p in later for w in p if w.status != "online"]
            if demand.accelerator == "auto" and not isinstance(_pools(demand, "cpu", online), str):
                reason = "Waiting for a GPU. To do without, set parallel.accelerator to `cpu`."
            elif not any(w.name in (demand.workers or [w.name]) for w in online):
                reason = "No worker that may run it takes jobs. Start one, or undrain one."
            return f"{reason} It would fit with {_listed(away)}."
    return f"{reason} No known worker, online or not, could run it."


def _outdated(known: Sequence[KnownWorker]) -> str:
    names = [w.name for w in known if OTHER_RELEASE in w.withdrawn.values() and not w.long_gone]
    advice = f" Install Trainport {__version__} on {_listed(names)}: another release gets no jobs."
    return advice if names else ""


def _trouble(worker: KnownWorker) -> str:
    codes = ", ".join(sorted(set(worker.withdrawn.values())))
    devices = _listed([f"{worker.accelerator}:{index}" for index in worker.withdrawn])
    return f"{worker.name} ({codes}: {devices})" if worker.size else f"{worker.name} ({codes})"


def _kind(demand: Demand, workers: Sequence[KnownWorker]) -> Accelerator:
    if demand.accelerator != "auto":
        return demand.accelerator
    gpus = [worker for worker in workers if worker.accelerator == "cuda"]
    return "cpu" if isinstance(_allowed(demand, gpus), str) else "cuda"


def _conditions(demand: Demand) -> Iterator[tuple[Callable[[KnownWorker], bool], str, str]]:
    """Each test, with the words for failing it and those for the workers that pass."""
    if demand.runs_code:
        lack = "runs users' code. Start one with --allow-code."
        yield (lambda worker: worker.allows_code), lack, " that allows code"
    if extra := demand.extra:
        lack = f"has {how_to_get(extra, where='a worker')}, and restart it."
        yield (lambda worker: extra in worker.extras), lack, f" with the `{extra}` extra"
    if demand.bf16:
        # A CPU emulates it.
        lack = "computes in bf16. Start one with newer GPUs, or submit with another precision."
        yield (lambda worker: worker.has_bf16 or worker.accelerator == "cpu"), lack, " with bf16"
    for folder in demand.folders:

        def may_see(worker: KnownWorker, folder: str = folder) -> bool:
            return worker.sees.get(folder, True)

        lack = (
            f"has the folder {folder!r}, which is read in place. "
            "Start one with a --data-root that holds it."
        )
        yield may_see, lack, " that has the data"


def _allowed(demand: Demand, workers: Sequence[KnownWorker]) -> tuple[Pool, str] | str:
    """The workers that have all but perhaps the devices, and words that tell them from others."""
    if not workers:
        return "No worker is online. Start one with `trainport worker`."
    left, among = list(workers), ""
    if demand.workers:
        left, among = [w for w in left if w.name in demand.workers], " among parallel.workers"
        if not left:
            wanted = " or ".join(map(repr, demand.workers[:_NAMES_SHOWN]))
            names = [worker.name for worker in workers]
            return f"No worker named {wanted} is online. {suggest(demand.workers[0], names)}"
    for passes, lack, quality in _conditions(demand):
        if not (left := list(filter(passes, left))):
            return f"No online worker{among} {lack}"
        among = quality
    return left, among


def _pools(demand: Demand, kind: Accelerator, workers: Sequence[KnownWorker]) -> list[Pool] | str:
    pools = _pools_of_any_memory(demand, kind, workers)
    if isinstance(pools, str) or not (demand.memory or demand.more_than):
        return pools
    roomy = with_room(demand, [worker for worker in workers if worker.accelerator == kind])
    pools = _pools_of_any_memory(not_shrunk_too_far(demand, [roomy]), kind, roomy)
    if not isinstance(pools, str):
        return pools
    widest = _most(demand, list(workers)) if demand.devices == "all" else demand.devices
    least = max(demand.memory.at_least(widest) if demand.memory else 0, demand.more_than)
    return f"It needs over {in_words(least)} on each device, and too few online have that."


def _pools_of_any_memory(
    demand: Demand, kind: Accelerator, workers: Sequence[KnownWorker]
) -> list[Pool] | str:
    allowed = _allowed(demand, workers)
    if isinstance(allowed, str):
        return allowed
    left, among = [worker for worker in allowed[0] if worker.accelerator == kind], allowed[1]
    unit = "GPUs" if kind == "cuda" else "CPU slots"
    if not left:
        fix = "parallel.accelerator `auto`"
        return f"No online worker{among} has {unit}. Start one that has, or ask for {fix}."
    if demand.least_devices > 1 or demand.nodes > 1:
        left = [worker for worker in left if not worker.is_sliced]
        if not left:
            return (
                f"No online worker{among} has whole GPUs, and a job cannot span MIG slices. "
                "Ask for one device."
            )
    if demand.nodes > 1:
        return _pools_of_one_version(demand, left, among, unit)
    needed = max(demand.device_ids) + 1 if demand.device_ids else demand.least_devices
    if large := [worker for worker in left if _has_devices(worker, demand)]:
        return [large]
    setting = "device_ids" if demand.device_ids else _count_setting(demand)
    return (
        f"No online worker{among} is large enough: parallel.{setting} needs {needed} {unit}, and "
        f"the largest has {_most(demand, left)}. Start a larger one, or ask for fewer."
    )


def _has_devices(worker: KnownWorker, demand: Demand) -> bool:
    if demand.device_ids:
        return all(index in worker.working for index in demand.device_ids)
    return worker.size >= demand.least_devices


def _pools_of_one_version(demand: Demand, workers: Pool, among: str, unit: str) -> list[Pool] | str:
    by_version: defaultdict[str, Pool] = defaultdict(list)
    for worker in workers:
        by_version[worker.versions].append(worker)
    if pools := [pool for pool in by_version.values() if _is_enough(demand, pool)]:
        return pools
    if _is_enough(demand, workers):
        differences = [f"{pool[0].name} has {versions}" for versions, pool in by_version.items()]
        return (
            "The workers of one job need the same versions, and too few have: "
            f"{'; '.join(differences[:_NAMES_SHOWN])}. Install the same on them."
        )
    if len(workers) < demand.nodes and not demand.min_devices:
        return (
            f"parallel.nodes needs {demand.nodes} workers with {unit}, and of those "
            f"online{among} there {'is' if len(workers) == 1 else 'are'} {len(workers)}. "
            "Start more, or ask for fewer."
        )
    return (
        f"parallel.{_count_setting(demand)} needs {demand.least_devices} {unit}, and no "
        f"{demand.nodes} online workers{among} have more than {_most(demand, workers)} together. "
        "Start larger ones, or ask for fewer devices or more nodes."
    )


def _is_enough(demand: Demand, pool: Pool) -> bool:
    least_nodes = 1 if demand.min_devices else demand.nodes
    return len(pool) >= least_nodes and _most(demand, pool) >= demand.least_devices


def _most(demand: Demand, pool: Pool) -> int:
    return sum(sorted(worker.size for worker in pool)[-demand.nodes :])


def _count_setting(demand: Demand) -> str:
    return "min_devices" if demand.min_devices else "devices"


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
