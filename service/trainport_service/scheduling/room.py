"""Which devices have the memory for a job.

A GPU's memory is its own. CPU slots have none of their own: a job's slots on one machine share
all of that machine's. A device whose memory is not known is taken to have enough.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trainport.memory_choices import USABLE_SHARE, Room
from trainport_service.scheduling.model import Demand, KnownWorker

Workers = Sequence[KnownWorker]


def with_room(demand: Demand, workers: Workers) -> list[KnownWorker]:
    """The workers as this job sees them: without the devices that are sure to be too small."""
    if not (demand.memory or demand.more_than):
        return [worker for worker in workers if worker.size]
    widest = max((worker.size for worker in workers), default=0)
    seen = (_only(worker, _large_enough(demand, worker, widest)) for worker in workers)
    return [worker for worker in seen if worker.size]


def among(pools: Sequence[Workers], devices: Mapping[str, set[int]]) -> Mapping[str, set[int]]:
    """Of these devices, those that the pools' workers offer to the job."""
    narrowed = {
        worker.id: devices[worker.id].difference(worker.withdrawn)
        for pool in pools
        for worker in pool
        if worker.withdrawn
    }
    return {**devices, **narrowed} if narrowed else devices


def not_shrunk_too_far(demand: Demand, pools: Sequence[Workers]) -> Demand:
    """On fewer devices, each has more of a sharded model."""
    need, least = demand.memory, demand.min_devices
    if not (need and least) or demand.devices == "all":
        return demand
    if not (sizes := [size for pool in pools for worker in pool for size in _gpu_sizes(worker)]):
        return demand
    enough = (n for n in range(least, demand.devices) if need.at_least(n) <= min(sizes))
    return replace(demand, min_devices=next(enough, demand.devices))


def best_first(demand: Demand, pools: Sequence[Workers]) -> Iterator[list[list[KnownWorker]]]:
    """The smallest cards that take the job as it is, then larger ones too. Failing those, the
    largest of the others first, on which it has to save memory."""
    need, is_fixed = demand.memory, demand.devices != "all" and not demand.device_ids
    if not (need and is_fixed) or demand.min_devices or demand.alone:
        return
    sizes = sorted({size for pool in pools for worker in pool for size in _gpu_sizes(worker)})
    if len(sizes) < 2:
        return
    ample = [size for size in sizes if need.as_asked <= USABLE_SHARE * size]
    spans = [(ample[0], size) for size in ample]
    spans += [(size, sizes[-1]) for size in reversed(sizes[1:]) if size not in ample]
    for low, high in spans:
        seen = [[_between(worker, low, high) for worker in pool] for pool in pools]
        seen = [[worker for worker in pool if worker.size] for pool in seen]
        if enough := [pool for pool in seen if suffices(demand, pool)]:
            yield enough


def awaits_estimate(demand: Demand, team: Workers, shares: Mapping[str, Sequence[int]]) -> bool:
    """Only a job that might fill half of one of these devices does."""
    is_possible = demand.guessed_bytes and all(worker.estimates for worker in team)
    return bool(is_possible) and 2 * demand.guessed_bytes > smallest_share(team, shares)


def smallest_share(team: Workers, shares: Mapping[str, Sequence[int]]) -> float:
    """The memory of the smallest of these devices."""
    return min(_size(w, index, len(shares[w.id])) for w in team for index in shares[w.id])


def roomiest(demand: Demand, pools: Sequence[Workers]) -> Room | None:
    """The best that idle workers could give the job."""
    rooms = [room for pool in pools if (room := _roomiest_in(demand, pool))]
    return max(rooms, key=lambda room: room.devices * room.device_bytes, default=None)


def _roomiest_in(demand: Demand, pool: Workers) -> Room | None:
    def share_of(worker: KnownWorker) -> Sequence[int]:
        count = worker.size if demand.devices == "all" else math.ceil(demand.devices / demand.nodes)
        largest_first = sorted(worker.working, key=lambda index: -_size(worker, index, 1))
        return demand.device_ids or largest_first[:count]

    shares = {worker.id: share_of(worker) for worker in pool}
    team = sorted(pool, key=lambda w: -len(shares[w.id]) * smallest_share([w], shares))
    team = team[: demand.nodes]
    size = smallest_share(team, shares)
    if size == math.inf:
        return None
    every = sum(len(shares[worker.id]) for worker in team)
    as_large = sorted(sum(each >= size for each in _gpu_sizes(worker)) for worker in pool)
    return Room(
        devices=every if demand.devices == "all" else demand.devices,
        device_bytes=int(size),
        most_devices=sum(as_large[-demand.nodes :]),
        has_bf16=all(worker.has_bf16 or worker.accelerator == "cpu" for worker in team),
    )


def _large_enough(demand: Demand, worker: KnownWorker, widest: int) -> list[int]:
    need = demand.memory if demand.memory and demand.memory.on == worker.accelerator else None

    def those_for(here: int, in_all: int) -> list[int]:
        least = need.at_least(in_all) if need else 0
        return [
            index
            for index in worker.working
            if _size(worker, index, here) >= least and _size(worker, index, 1) > demand.more_than
        ]

    if demand.devices != "all":
        return those_for(demand.devices // demand.nodes, demand.devices)
    # The most devices that can each take their part.
    for count in range(worker.size, 0, -1):
        if len(found := those_for(count, count + (demand.nodes - 1) * widest)) >= count:
            return found[:count] if worker.accelerator == "cpu" else found
    return []


def _size(worker: KnownWorker, index: int, slots_taken: int) -> float:
    size = worker.memory[index] if worker.memory else None
    if not size:
        return math.inf
    return size / slots_taken if worker.accelerator == "cpu" else size


def _gpu_sizes(worker: KnownWorker) -> list[int]:
    if worker.accelerator == "cpu" or not worker.memory:
        return []
    return [size for index in worker.working if (size := worker.memory[index])]


def _between(worker: KnownWorker, low: int, high: int) -> KnownWorker:
    return _only(worker, [i for i in worker.working if low <= _size(worker, i, 1) <= high])


def _only(worker: KnownWorker, indices: Sequence[int]) -> KnownWorker:
    others = dict.fromkeys(worker.working.keys() - set(indices), "too_small")
    return replace(worker, withdrawn={**worker.withdrawn, **others}) if others else worker


def suffices(demand: Demand, pool: Workers) -> bool:
    most = sum(sorted(worker.size for worker in pool)[-demand.nodes :])
    return len(pool) >= demand.nodes and most >= demand.least_devices
