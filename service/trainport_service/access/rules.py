"""Which role may call which route. A route that is not named here is closed, not open:
reading it takes a user's or an admin's key, and any other method takes an admin's.
"""

from typing import Literal

Audience = Literal["anyone", "users", "admins", "workers"]

DOCS_ASSETS = "/static-offline-docs"
DASHBOARD_ASSET = "/dashboard/{name:path}"

_PUBLIC = {
    "/",
    DASHBOARD_ASSET,
    "/healthz",
    "/docs",
    "/docs/oauth2-redirect",
    "/openapi.json",
    DOCS_ASSETS,
}
_OF_WORKERS = (
    "/v1/workers/assignments/{assignment_id}/",
    "/v1/workers/calls/{call_id}/",
    "/v1/workers/links/{link_id}/",
)
# Those that change what exists also check whose it is.
_USERS_MAY = {
    "POST /v1/jobs",
    "POST /v1/jobs/{job_id}/cancel",
    "POST /v1/jobs/{job_id}/pause",
    "POST /v1/jobs/{job_id}/resume",
    "POST /v1/jobs/{job_id}/predict",
    "POST /v1/jobs/{job_id}/recommend",
    "POST /v1/jobs/{job_id}/evaluate",
    "DELETE /v1/jobs/{job_id}",
    "PUT /v1/endpoints/{name}",
    "POST /v1/endpoints/{name}/predict",
    "POST /v1/endpoints/{name}/recommend",
    "POST /v1/endpoints/{name}/rollback",
    "DELETE /v1/endpoints/{name}",
    "POST /v1/comparisons",
    "POST /v1/comparisons/{comparison_id}/cancel",
    "DELETE /v1/comparisons/{comparison_id}",
    "POST /v1/sweeps",
    "POST /v1/sweeps/{sweep_id}/cancel",
    "DELETE /v1/sweeps/{sweep_id}",
    "POST /v1/datasets",
    "DELETE /v1/datasets/{dataset_id}",
    "POST /v1/files",
    "DELETE /v1/files/{file_id}",
    "POST /v1/webhook-secret/rotate",
    "POST /openai/v1/files",
    "DELETE /openai/v1/files/{file_id}",
    "POST /openai/v1/fine_tuning/jobs",
    "POST /openai/v1/fine_tuning/jobs/{job_id}/cancel",
    "POST /openai/v1/fine_tuning/jobs/{job_id}/pause",
    "POST /openai/v1/fine_tuning/jobs/{job_id}/resume",
    "POST /openai/v1/chat/completions",
    "DELETE /openai/v1/models/{model:path}",
}


def audience_of(method: str, template: str) -> Audience:
    if template == "/v1/workers/sync" or template.startswith(_OF_WORKERS):
        return "workers"
    if method in ("GET", "HEAD"):
        return "anyone" if template in _PUBLIC else "users"
    return "users" if f"{method} {template}" in _USERS_MAY else "admins"
