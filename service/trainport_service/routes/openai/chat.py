"""The models that can be chatted with, and their answers."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.responses import StreamingResponse

from trainport.refusal import Refusal
from trainport_service import queue
from trainport_service.access import Caller
from trainport_service.errors import Rejection
from trainport_service.openai_protocol import tunings
from trainport_service.openai_protocol.completions import Completion, options_of, tools_of
from trainport_service.openai_protocol.replies import (
    ChatCompletion,
    Deleted,
    ModelObject,
    OpenAIList,
    seconds,
)
from trainport_service.openai_protocol.requests import ChatRequest
from trainport_service.routes.common import Service, while_connected
from trainport_service.routes.openai.common import refusals
from trainport_service.routes.progress import LIVE
from trainport_service.routes.strict import StrictRoute
from trainport_service.runtime import Runtime
from trainport_service.serving import views
from trainport_service.serving.chat import chat

router = APIRouter(route_class=StrictRoute)

ModelName = Annotated[str, Path(description="A `fine_tuned_model`, or an endpoint's name.")]


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """Closed once the reply has been sent, or its caller has hung up."""
    async with AsyncExitStack() as stack:
        yield stack


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {"text/event-stream": {}}}}
    | refusals({"5XX": "No worker could answer. `error.message` says why."}),
)
async def create_chat_completion(
    service: Service,
    caller: Caller,
    request: Request,
    held: Annotated[AsyncExitStack, Depends(_until_sent)],
    asked: ChatRequest,
) -> Response:
    """Answer a chat, whole or as a stream. To hang up stops the generation."""
    options = options_of(asked)
    model = await service.glance(tunings.job_behind, asked.model)
    answering = chat(service, caller, model, asked.messages, tools_of(asked), options)
    try:
        answer = await while_connected(request, held.enter_async_context(answering))
    except Rejection as rejection:
        if rejection.code == "not_found":
            raise tunings.no_such_model(asked.model) from None
        raise
    completion = Completion(asked, answer)
    if asked.stream:
        return StreamingResponse(completion.chunks(), media_type="text/event-stream", headers=LIVE)
    whole = await while_connected(request, completion.whole())
    return Response(whole.model_dump_json(), media_type="application/json")


@router.get("/models")
async def list_openai_models(service: Service) -> OpenAIList[ModelObject]:
    """The endpoints that serve a language model, and the models tuned through this protocol."""
    return OpenAIList[ModelObject].of(await _models(service))


@router.get("/models/{model:path}")
async def get_openai_model(service: Service, model: ModelName) -> ModelObject:
    """One of those models."""
    for each in await _models(service):
        if each.id == model:
            return each
    raise tunings.no_such_model(model)


@router.delete("/models/{model:path}")
async def delete_openai_model(service: Service, caller: Caller, model: ModelName) -> Deleted:
    """Remove a `fine_tuned_model` for good, and with it its job."""
    caller.require_owner((await get_openai_model(service, model)).owned_by, model)
    if not model.startswith("ft:"):
        raise Refusal("model", f"This is an endpoint. Use DELETE /v1/endpoints/{model}.")
    await service.write(queue.delete, await service.read(tunings.job_behind, model))
    return Deleted(id=model, object="model")


async def _models(service: Runtime) -> list[ModelObject]:
    served = [
        ModelObject(id=each.name, created=seconds(each.created_at), owned_by=each.owner)
        for each in await views.endpoints(service)
        if each.kind == "chat"
    ]
    return served + await service.read(tunings.models)
