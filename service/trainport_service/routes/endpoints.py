"""Stable names for trained models."""

from typing import Annotated

from fastapi import APIRouter, Body, Path, Query, Request, Response

from trainport.endpoints import (
    NAME_PATTERN,
    Endpoint,
    EndpointPredictions,
    EndpointSpec,
    RollbackRequest,
)
from trainport.refusal import Refusal
from trainport.resources import Page
from trainport_service.access import Caller, CodePermit
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.database.pages import page
from trainport_service.predictions.answering import answer
from trainport_service.routes import predict
from trainport_service.routes.common import CALL_REFUSALS, MAX_PAGE, Limit, Service, refusals
from trainport_service.routes.strict import StrictRoute
from trainport_service.serving import switching, targets, views

router = APIRouter(prefix="/v1/endpoints", tags=["Endpoints"], route_class=StrictRoute)

EndpointName = Annotated[
    str,
    Path(
        pattern=NAME_PATTERN,
        description="Up to 63 small letters, digits, dots, hyphens and underscores.",
    ),
]
NO_SUCH_ENDPOINT = refusals({404: "`not_found`: there is no such endpoint."})
NO_DEVICE = refusals({503: "`no_worker`, or `no_device`: none is free within the quota."})
_OF_A_SWITCH = CODE_REFUSAL | CALL_REFUSALS | NO_DEVICE
_EXAMPLE = {"job": "job_0123456789abcdef0123", "idle_seconds": 3600}


@router.get("")
async def list_endpoints(
    service: Service,
    after: Annotated[
        str | None, Query(pattern=NAME_PATTERN, description="Only names that sort after this.")
    ] = None,
    limit: Limit = MAX_PAGE,
) -> Page[Endpoint]:
    """The endpoints, by name."""
    return page(
        [each for each in await views.endpoints(service) if each.name > (after or "")], limit
    )


@router.put(
    "/{name}",
    response_description="The endpoint has been changed, or was like this already.",
    responses={201: {"model": Endpoint, "description": "The endpoint is new."}}
    | refusals({404: "`not_found`: there is no such job."})
    | _OF_A_SWITCH,
)
async def put_endpoint(
    service: Service,
    caller: Caller,
    response: Response,
    name: EndpointName,
    spec: Annotated[EndpointSpec, Body(openapi_examples={"on a CPU": {"value": _EXAMPLE}})],
) -> Endpoint:
    """Serve a job's present weights under this name, as a new version.

    The reply comes once the model is warm, and until then the earlier version answers. One that
    cannot be loaded changes nothing. The same weights make no second version.
    """
    if name.startswith("job_"):
        raise Refusal("name", "This would pass for a job's id. Begin it in another way.")
    if await switching.put(service, caller, name, spec):
        response.status_code = 201
    return await views.endpoint(service, name)


@router.get("/{name}", responses=NO_SUCH_ENDPOINT)
async def get_endpoint(service: Service, name: EndpointName) -> Endpoint:
    """How an endpoint stands, with its versions."""
    return await views.endpoint(service, name)


@router.delete("/{name}", status_code=204, responses=NO_SUCH_ENDPOINT)
async def delete_endpoint(service: Service, caller: Caller, name: EndpointName) -> None:
    """Remove an endpoint with its versions. Their jobs stay, and can now be deleted."""
    await switching.delete(service, caller, name)


@router.post(
    "/{name}/rollback",
    responses=NO_SUCH_ENDPOINT | _OF_A_SWITCH | refusals({409: "`no_earlier_version`."}),
)
async def roll_back_endpoint(
    service: Service, caller: Caller, name: EndpointName, to: RollbackRequest | None = None
) -> Endpoint:
    """Serve the version that the present one replaced, or any that is kept, once it is warm."""
    await switching.roll_back(service, caller, name, to.version if to else None)
    return await views.endpoint(service, name)


@router.post(
    "/{name}/predict",
    response_model=EndpointPredictions,
    response_description="One for each row. The header `Trainport-Version` has the version too.",
    responses=predict.RESPONSES | NO_SUCH_ENDPOINT | NO_DEVICE,
    openapi_extra=predict.BODY,
)
async def predict_with_endpoint(
    service: Service,
    permit: CodePermit,
    request: Request,
    name: EndpointName,
    keep: predict.Keep = None,
    form: predict.Form = None,
) -> Response:
    """As a job's `predict`, with the endpoint's present version."""
    target = await targets.of_endpoint(service, name)
    permit.check_code(target.runs_code)
    return await answer(service, request, target, keep, form)
