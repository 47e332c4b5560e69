"""How good a job's model is."""

from fastapi import APIRouter, Request, Response
from sqlmodel import Session

from trainport.reports import FORMAT_VERSION, REPORT_FILE, EvaluateRequest, Report
from trainport.resources import AT_REST
from trainport_service.access import CodePermit
from trainport_service.access.code import CODE_REFUSAL
from trainport_service.errors import Rejection, no_such
from trainport_service.routes.common import (
    CALL_REFUSALS,
    NO_SUCH_JOB,
    JobId,
    Service,
    refusals,
    while_connected,
)
from trainport_service.routes.strict import StrictRoute
from trainport_service.serving import targets
from trainport_service.tables import ArtifactRow, JobRow
from trainport_service.worker_calls import evaluations

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Results"], route_class=StrictRoute)


@router.get(
    "/report",
    response_model=Report,
    responses=NO_SUCH_JOB | refusals({409: "`no_report`: it has none, or none yet, and why."}),
)
async def get_report(service: Service, job_id: JobId) -> Response:
    """How good `model.safetensors` is on the validation rows, beside a trivial baseline.

    It is stored with the weights, whenever the job ends or is paused.
    """
    storage, file_id = service.store.storage, await service.read(_stored_report, job_id)

    def read() -> str:
        with storage.open(file_id) as file:
            try:
                report = Report.model_validate_json(file.read())
            except ValueError:
                report = None
        if report is None or report.format_version > FORMAT_VERSION:
            detail = f"The job's {REPORT_FILE} is not one that this release can read. Upgrade it."
            raise Rejection(409, "no_report", detail)
        return report.model_dump_json()

    return Response(await storage.call(read), media_type="application/json")


@router.post(
    "/evaluate",
    responses=NO_SUCH_JOB
    | CODE_REFUSAL
    | CALL_REFUSALS
    | refusals(
        {
            409: "`no_model`; or `not_evaluable`, as for a custom dataset.",
            422: "`invalid_request`: the upload does not fit the model.",
        }
    ),
)
async def evaluate_job(
    service: Service, permit: CodePermit, request: Request, job_id: JobId, asked: EvaluateRequest
) -> Report:
    """The same report on all rows of another upload. It is not stored.

    A worker computes it on its CPU, in at most ten minutes. A label that training never had counts
    as one that the model gets wrong.
    """
    target = await targets.of_job(service, job_id)
    permit.check_code(target.runs_code)
    return await while_connected(request, evaluations.evaluate(service, target, asked.dataset))


def _stored_report(session: Session, job_id: str) -> str:
    if (job := session.get(JobRow, job_id)) is None:
        raise no_such("job", job_id)
    evaluate = f"POST /v1/jobs/{job_id}/evaluate scores its model on an upload."
    if "script" in job.spec:
        cause = "it runs a script, whose predictions Trainport never sees. See its metrics."
    elif row := session.get(ArtifactRow, {"job_id": job_id, "name": REPORT_FILE}):
        return row.file_id
    elif not job.spec["dataset"].get("validation"):
        cause = f"it has no validation rows. Train with dataset.validation; or {evaluate}"
    elif job.status not in AT_REST:
        cause = f"its status is {job.status}. Wait for its end, or pause it."
    elif job.status == "succeeded":
        cause = f"its best weights are from a release that made none. {evaluate}"
    else:
        cause = f"it is {job.status}, and has stored no validated weights with one. Resume it."
    raise Rejection(409, "no_report", f"{job_id} has no report: {cause}")
