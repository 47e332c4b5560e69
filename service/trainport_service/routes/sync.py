"""The long poll through which a worker learns what to do."""

from fastapi import APIRouter, Request

from trainport.protocol import PROTOCOL_VERSION, SyncReply, SyncRequest
from trainport_service.access import WorkerKeyId
from trainport_service.cluster import workers
from trainport_service.errors import Rejection
from trainport_service.routes.common import Service, refusals
from trainport_service.routes.strict import StrictRoute
from trainport_service.signals import CALLS

router = APIRouter(prefix="/v1/workers", tags=["Worker protocol"], route_class=StrictRoute)


@router.post("/sync", responses=refusals({409: "`name_taken` or `protocol_mismatch`."}))
async def sync_worker(
    service: Service, key_id: WorkerKeyId, request: SyncRequest, call: Request
) -> SyncReply:
    """Register, renew the lease, and learn what to start and to stop."""
    if request.protocol != PROTOCOL_VERSION:
        detail = await service.write(workers.turn_away, request.worker, key_id)
        raise Rejection(409, "protocol_mismatch", detail)
    leases = service.store.leases
    deadline = service.deadline(min(request.wait_seconds, leases.seconds / 3))
    if worker_id := await service.read(workers.recognise, request, key_id):
        leases.renew(worker_id)
    else:
        worker_id = await service.write(workers.check_in, leases, request, key_id)
    leases.usage[worker_id] = request.usage
    with service.signals.watch(("worker", worker_id), CALLS) as watch:
        while reply := await service.read(workers.orders, worker_id, request):
            # A worker call that is handed to a dead worker's call would wait out the lease.
            if service.calls.any_waiting and await call.is_disconnected():
                break
            calls, strays = service.calls.orders(request)
            look_for = service.store.outlook.folders
            has_news = reply.run or reply.stop or reply.kill or reply.nodes or calls or strays
            if has_news or set(look_for) - request.sees.keys() or not await watch.wait(deadline):
                more = {"calls": calls, "kill": reply.kill + strays, "look_for": look_for}
                return reply.model_copy(update=more)
    return SyncReply()
