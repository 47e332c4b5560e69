"""Keeps warm what should be: it loads endpoints that lost their model, and unloads what is idle."""

import time
from contextlib import suppress

from sqlmodel import Session, col, select

from trainport_service.cluster import workers
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.scheduling import claims
from trainport_service.serving import replicas, targets
from trainport_service.serving.state import Awake, Replica, Serving
from trainport_service.signals import SERVING, WORKERS
from trainport_service.tables import ClaimRow, EndpointRow
from trainport_service.worker_calls.pending import Boot, boot_of

_TICK_SECONDS = 0.5
_SECONDS_AFTER_A_FAILURE = 60


async def keep_models(service: Runtime) -> None:
    """Runs until the service stops."""
    serving = service.serving
    for name in await service.read(_were_awake):
        with suppress(Rejection):  # Its requests will say what is wrong.
            await targets.of_endpoint(service, name)
    with service.signals.watch(SERVING, WORKERS) as watch:
        try:
            while not service.signals.closed:
                await _follow_workers(service)
                _tend_endpoints(service)
                wanted = {awake.target.key for awake in serving.awake.values()}
                for key, replica in list(serving.replicas.items()):
                    if key not in wanted and not _is_in_use(serving, replica):
                        replicas.unload(service, replica)
                has_work = serving.replicas or serving.awake
                await watch.wait(service.deadline(_TICK_SECONDS) if has_work else None)
        finally:
            if service.signals.closed:
                for link in list(serving.links.by_worker.values()):
                    link.close()


def _were_awake(session: Session) -> list[str]:
    claimed = col(EndpointRow.name).in_(select(ClaimRow.endpoint))
    query = select(EndpointRow.name).where(claimed | col(EndpointRow.idle_seconds).is_(None))
    return list(session.exec(query))


async def _follow_workers(service: Runtime) -> None:
    """Leave the workers and the devices that are lost, and give up the devices that are unused."""
    serving = service.serving
    # Only what is older than the reading can be judged by it.
    links = list(serving.links.by_worker.values())
    placed = [(each, each.link, each.device) for each in serving.replicas.values() if each.link]
    online, places = await service.read(_places)
    for link in links:
        if link.boot not in online:
            link.close()
    for replica, link, device in placed:
        name = replica.target.device_of
        if name and link.is_open and places.get(name) != (link.worker, device):
            replicas.unload(service, replica)
    users = [each.target for each in serving.replicas.values()]
    users += [each.target for each in serving.awake.values()]
    if unused := places.keys() - {target.device_of for target in users}:
        await service.write(claims.give_up, unused)


def _places(session: Session) -> tuple[set[Boot], dict[str, tuple[str | None, int | None]]]:
    online = workers.online(session)
    names: dict[str | None, str] = {row.id: row.name for row in online}
    places = {row.endpoint: (names.get(row.worker_id), row.device) for row in claims.every(session)}
    return {boot_of(row.offer) for row in online}, places


def _tend_endpoints(service: Runtime) -> None:
    serving = service.serving
    for name, awake in list(serving.awake.items()):
        replica = serving.replicas.get(awake.target.key)
        if replica and replica.link and not replica.load_id:
            awake.used_at = time.monotonic()  # The time that it takes to load is not idle.
        if _is_idle(serving, awake):
            del serving.awake[name]
            serving.announce()
        elif replica and replica.load_id:
            awake.trouble = None
            replicas.mark_as_endpoints(replica)
        elif _may_load(service, awake):
            replicas.begin_loading(service, awake.target)


def _is_idle(serving: Serving, awake: Awake) -> bool:
    assert awake.target.endpoint is not None
    limit = awake.target.endpoint.idle_seconds
    is_late = limit is not None and time.monotonic() - awake.used_at > limit
    return is_late and not serving.under_way[awake.target.key]


def _may_load(service: Runtime, awake: Awake) -> bool:
    if awake.target.runs_code and not service.settings.allow_code:
        return False
    if awake.trouble is None:
        return True
    pause = _TICK_SECONDS if awake.trouble.status == 503 else _SECONDS_AFTER_A_FAILURE
    return time.monotonic() - awake.troubled_at > pause


def _is_in_use(serving: Serving, replica: Replica) -> bool:
    if replica.holders or serving.under_way[replica.target.key]:
        return True
    name = replica.target.device_of  # A base model does not keep a device for itself.
    has_place = not name or (name in serving.awake and serving.awake[name].target.device_of)
    return bool(has_place) and time.monotonic() < replica.kept_until
