"""Asking a ranking model, by its job or by an endpoint's name."""

from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response

from trainport import link
from trainport.endpoints import VERSION_HEADER
from trainport.ranking import EndpointRecommendations, Recommendation, RecommendRequest
from trainport.resources import Page
from trainport_service.errors import Rejection
from trainport_service.routes.common import (
    CALL_REFUSALS,
    NO_SUCH_JOB,
    JobId,
    Service,
    refusals,
    while_connected,
)
from trainport_service.routes.endpoints import NO_DEVICE, NO_SUCH_ENDPOINT, EndpointName
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.serving import placing, replicas, targets
from trainport_service.serving.links import Exchange
from trainport_service.serving.state import Target
from trainport_service.worker_calls.asking import able_workers

router = APIRouter(route_class=StrictRoute)

_EXAMPLES = {"for users": {"users": [7, 12], "k": 5}, "similar items": {"items": ["sku-41"]}}
Asked = Annotated[
    RecommendRequest,
    Body(openapi_examples={name: {"value": value} for name, value in _EXAMPLES.items()}),
]
_REFUSALS = CALL_REFUSALS | refusals(
    {409: "`no_model`: the job has no weights yet. `not_a_ranking_model`: it has another task."}
)


@router.post(
    "/v1/jobs/{job_id}/recommend",
    tags=["Results"],
    response_model=Page[Recommendation],
    response_description="One for each user or item, in order.",
    responses=_REFUSALS | NO_SUCH_JOB,
)
async def recommend(service: Service, request: Request, job_id: JobId, asked: Asked) -> Response:
    """The best items for some users, or the items most like some others, by a `ranking` job.

    A user or item that it does not know gets the most popular items, with `popular: true`.
    """
    asked.check()
    return await _answer(service, request, await targets.of_job(service, job_id), asked)


@router.post(
    "/v1/endpoints/{name}/recommend",
    tags=["Endpoints"],
    response_model=EndpointRecommendations,
    response_description="One for each user or item. `Trainport-Version` has the version too.",
    responses=_REFUSALS | NO_SUCH_ENDPOINT | NO_DEVICE,
)
async def recommend_with_endpoint(
    service: Service, request: Request, name: EndpointName, asked: Asked
) -> Response:
    """As a job's `recommend`, with the endpoint's present version."""
    asked.check()
    return await _answer(service, request, await targets.of_endpoint(service, name), asked)


async def _answer(
    service: Runtime, request: Request, target: Target, asked: RecommendRequest
) -> Response:
    if target.metadata.task != "ranking":
        raise Rejection(409, "not_a_ranking_model", _why_not(target))
    with service.serving.admitted(target):
        if target.key not in service.serving.replicas:
            await able_workers(service, placing.needs_of(target))
        lines = await while_connected(request, _ask(service, target, asked))
    version = target.endpoint.version if target.endpoint else None
    rest = f',"version":{version}' if version else ""
    rows = lines.rstrip("\n").replace("\n", ",")
    return Response(
        f'{{"data":[{rows}],"has_more":false{rest}}}',
        headers={VERSION_HEADER: str(version)} if version else {},
        media_type="application/json",
    )


async def _ask(service: Runtime, target: Target, asked: RecommendRequest) -> str:
    parts: list[str] = []

    def order(exchange: Exchange, model: int) -> link.Recommend:
        parts.clear()  # What a lost worker had sent.
        return link.Recommend(id=exchange.id, model=model, asked=asked)

    async with replicas.in_time(), aclosing(replicas.ask(service, target, order)) as replies:
        async for reply in replies:
            if isinstance(reply, link.Output):
                parts.append(reply.text)
    return "".join(parts)


def _why_not(target: Target) -> str:
    detail = (
        f"This model is for {target.metadata.task}, so call `predict`. To recommend, train a job "
        "with `task: ranking` on a table with dataset.user and dataset.item."
    )
    if target.metadata.inputs.kind == "ratings":
        detail += " The highest predicted ratings are a poor guide to what a user will choose."
    return detail
