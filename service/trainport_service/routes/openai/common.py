"""What the routes of OpenAI's protocol share."""

from typing import Annotated

from fastapi import Depends, Header

from trainport.data_resources import Dataset
from trainport_service.data import uploads
from trainport_service.openai_protocol.repeats import Repeat
from trainport_service.routes.common import IdempotencyKey, Responses
from trainport_service.runtime import Runtime
from trainport_service.web.openai_errors import OpenAIError

READING_SECONDS = 300
"""Half of what OpenAI's clients wait for a reply."""


def refusals(descriptions: dict[int | str, str]) -> Responses:
    return {
        status: {"description": text, "model": OpenAIError} for status, text in descriptions.items()
    }


async def _repeat(
    key: IdempotencyKey = None,
    earlier_tries: Annotated[
        int,
        Header(
            alias="X-Stainless-Retry-Count",
            ge=0,
            description="OpenAI's clients count their tries here. Above 0, the same body returns "
            "what an earlier try made.",
        ),
    ] = 0,
) -> Repeat:
    return Repeat(key, earlier_tries)


MayRepeat = Annotated[Repeat, Depends(_repeat)]


async def once_read(service: Runtime, dataset_id: str) -> Dataset:
    """A program for OpenAI makes its job as soon as its upload has returned."""
    return await service.long_poll(
        ("status", dataset_id),
        READING_SECONDS,
        lambda: service.read(uploads.dataset, dataset_id),
        until=lambda dataset: dataset.status != "processing",
    )
