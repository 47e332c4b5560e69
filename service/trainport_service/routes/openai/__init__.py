"""OpenAI's protocol, under /openai/v1."""

from fastapi import APIRouter

from trainport_service.routes.openai import chat, files, fine_tuning
from trainport_service.routes.openai.common import refusals
from trainport_service.web.openai_errors import PREFIX

router = APIRouter(
    prefix=PREFIX,
    tags=["OpenAI's protocol"],
    responses=refusals({"4XX": "The request was refused. `error.message` says what to do."}),
)
for routes in (files, fine_tuning, chat):
    router.include_router(routes.router)
