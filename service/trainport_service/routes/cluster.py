"""What the service has to offer: workers and models."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from trainport.catalogue import MODELS
from trainport.refusal import Refusal
from trainport.resources import ModelInfo, Page, Worker
from trainport_service.access import Admin
from trainport_service.cluster import roster, views
from trainport_service.database.pages import page
from trainport_service.errors import quoted
from trainport_service.routes.common import MAX_PAGE, Limit, Service, refusals
from trainport_service.routes.strict import StrictRoute

router = APIRouter(tags=["Cluster"], route_class=StrictRoute)

WorkerName = Annotated[str, Path(description="The worker's name or id.")]
_NO_SUCH_WORKER = refusals({404: "`not_found`: there is no such worker."})


@router.get("/v1/workers")
async def list_workers(
    service: Service,
    after: Annotated[str | None, Query(description="Begin after the worker with this id.")] = None,
    limit: Limit = MAX_PAGE,
) -> Page[Worker]:
    """Every known worker, by name, with its devices and the jobs that hold them."""
    workers = await service.read(views.all_workers, service.store.leases)
    return page(workers[_index_after([worker.id for worker in workers], after) :], limit)


@router.post("/v1/workers/{name:path}/drain", responses=_NO_SUCH_WORKER)
async def drain_worker(service: Service, _: Admin, name: WorkerName) -> Worker:
    """Give it no new jobs, even after restarts. Those that it is running go on to their end."""
    await service.write(roster.set_drained, name, drained=True)
    return await service.read(views.worker, service.store.leases, name)


@router.post("/v1/workers/{name:path}/undrain", responses=_NO_SUCH_WORKER)
async def undrain_worker(service: Service, _: Admin, name: WorkerName) -> Worker:
    """Give it jobs again."""
    await service.write(roster.set_drained, name, drained=False)
    return await service.read(views.worker, service.store.leases, name)


@router.delete(
    "/v1/workers/{name:path}",
    status_code=204,
    responses=_NO_SUCH_WORKER | refusals({409: "`worker_online`: stop it first."}),
)
async def delete_worker(service: Service, _: Admin, name: WorkerName) -> None:
    """Forget a worker that is offline. The jobs that it ran still name it."""
    await service.write(roster.forget, name)


@router.get("/v1/models")
async def list_models(
    after: Annotated[str | None, Query(description="Begin after the model with this name.")] = None,
    limit: Limit = MAX_PAGE,
) -> Page[ModelInfo]:
    """The models that can be trained, with their options and defaults."""
    return page(list(MODELS.values())[_index_after(list(MODELS), after) :], limit)


def _index_after(keys: list[str], after: str | None) -> int:
    if after is None:
        return 0
    if after not in keys:
        raise Refusal("after", f"{quoted(after)} is not in this list. Give a page's last item.")
    return keys.index(after) + 1
