"""Using a job's model."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from trainport.data_resources import Format, PredictFile, Prediction, PredictRows
from trainport.resources import Page
from trainport_service.access import CodePermit
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.predictions.answering import answer
from trainport_service.routes.common import (
    CALL_REFUSALS,
    NO_SUCH_JOB,
    UPLOAD_REFUSALS,
    JobId,
    Responses,
    Service,
    refusals,
)
from trainport_service.routes.forms import documented
from trainport_service.routes.strict import StrictRoute
from trainport_service.serving import targets

router = APIRouter(tags=["Results"], route_class=StrictRoute)

Keep = Annotated[
    str | None, Query(description="Columns to copy next to each prediction, comma-separated.")
]
Form = Annotated[
    Format | None, Query(alias="format", description="The reply's format; by default JSON.")
]
RESPONSES: Responses = {
    200: {"content": {"text/csv": {}}},
    **CODE_REFUSAL,
    **UPLOAD_REFUSALS,
    **CALL_REFUSALS,
    **refusals({422: "`invalid_request`: the rows do not fit the model."}),
}
BODY = documented(
    PredictFile,
    PredictRows,
    table={"inputs": [{"id": 7, "island": "Dream", "mass": 3800}], "keep": ["id"]},
    text={"inputs": ["A fine film.", "Two hours too long."]},
    chat={"inputs": [{"messages": [{"role": "user", "content": "Hi"}]}], "max_tokens": 64},
    arrays={"inputs": [[0.1, -1.2, 0.3, 0, 0, 0, 0, 0, 0, 1]]},
)


@router.post(
    "/v1/jobs/{job_id}/predict",
    response_model=Page[Prediction],
    response_description="One for each row, in order. Images from a file also have `file`.",
    responses=RESPONSES | NO_SUCH_JOB,
    openapi_extra=BODY,
)
async def predict(
    service: Service,
    permit: CodePermit,
    request: Request,
    job_id: JobId,
    keep: Keep = None,
    form: Form = None,
) -> Response:
    """Predict with `model.safetensors` and exactly the training's preprocessing.

    Send JSON `inputs` (up to 16 MiB), or a `file`: a table, an image, an archive of images, or an
    `.npz` with `x`. A worker computes the answer on its CPU, even while its devices are busy, and
    keeps the model warm for five minutes. A language model answers each of up to 1,000 prompts.
    """
    target = await targets.of_job(service, job_id)
    permit.check_code(target.runs_code)
    return await answer(service, request, target, keep, form)
