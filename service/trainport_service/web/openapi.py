"""The text and the examples of /docs."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.models import Example

from trainport.resources import Problem
from trainport.script_spec import ResolvedScriptJob
from trainport.spec import ResolvedOptimizer, ResolvedParallel, ResolvedSpec
from trainport_service.access.rules import audience_of

INTRODUCTION = """
Post a job, a worker trains it with PyTorch on its own devices, and the losses come back epoch by
epoch.

1. `POST /v1/jobs` with one of its examples. Only `dataset` is required, and the reply shows the
   job with every default filled in.
2. `GET /v1/jobs/{job_id}?wait=60` holds until the job has ended. For each epoch as it ends, read
   `/stream`, or call `/events` with `after` and `wait`.
3. `GET /v1/jobs/{job_id}/artifacts/model.safetensors` has the weights.

For your own data, first send a table or an archive of images to `POST /v1/datasets`, and give the
reply's `id` as the job's `dataset`; a table also needs a `target`:
`{"dataset": {"id": "ds_...", "target": "price"}}`. `POST /v1/jobs/{job_id}/predict` then answers
for new rows.

A job is `queued`, then `running`, and ends as `succeeded`, `failed` or `cancelled`; it can be
`paused` on the way. While it is queued, `status_reason` says what it waits for.

**Keys**: once the service has any, press Authorize, or send `Authorization: Bearer KEY`. Without a
valid key the answer is 401. Users read everything and change only what is theirs; else it is 403.

**Lists** are `{"data": [...], "has_more": false}`. For the next page, pass the last item's id
(or epoch, or name) as `after`. **Times** are RFC 3339, in UTC. A loss that is not finite is `null`.

**Errors** are RFC 9457 problems (`application/problem+json`). `code` is for programs, `detail`
says what to do, and `errors` names each field at fault. Unknown fields and query parameters are
refused. A body that is not a multipart form is read as JSON whatever its `Content-Type`, and may
have up to 1 MiB (for predictions, 16 MiB).
"""

TAGS = [
    {"name": "Jobs", "description": "Submit, find and steer jobs."},
    {"name": "Results", "description": "A job's epochs, events, output, files and predictions."},
    {"name": "Endpoints", "description": "Stable names for trained models, which stay warm."},
    {"name": "Comparisons and sweeps", "description": "One job in many variations."},
    {"name": "Data", "description": "Your own datasets, and weights to start from."},
    {"name": "Cluster", "description": "What can be trained, and on what."},
    {
        "name": "OpenAI's protocol",
        "description": "For the `openai` package, with `/openai/v1` as its `base_url`. Replies, "
        "pages and errors have OpenAI's shapes.",
    },
    {"name": "Worker protocol", "description": "Only workers call these."},
]

_LINEAR = {
    "model": "linear",
    "dataset": {"name": "synthetic", "samples": 100, "features": 10},
    "epochs": 10,
    "batch_size": 100,
    "optimizer": {"name": "sgd", "lr": 0.01},
}
JOB_EXAMPLES = {
    "ddp": Example(
        summary="Linear regression with DistributedDataParallel on two devices",
        value=_LINEAR | {"parallel": {"strategy": "ddp", "devices": 2}},
    ),
    "dp": Example(
        summary="The same with DataParallel on devices 0 and 1",
        value=_LINEAR | {"parallel": {"strategy": "dp", "device_ids": [0, 1]}},
    ),
    "smallest": Example(summary="The smallest job: all defaults", value={"dataset": "synthetic"}),
    "classifier": Example(
        summary="A classifier with validation and early stopping",
        value={
            "name": "three classes",
            "model": {"name": "mlp", "hidden": [64]},
            "dataset": {"name": "synthetic", "samples": 5000, "classes": 3, "validation": 0.2},
            "early_stopping": {"metric": "val_accuracy", "patience": 3},
            "tags": ["example"],
        },
    ),
    "images": Example(
        summary="A CNN on Fashion-MNIST, which the worker downloads",
        value={
            "model": "small_cnn",
            "dataset": "fashion_mnist",
            "epochs": 4,
            "optimizer": {"name": "adamw", "lr": 0.003},
            "schedule": "one_cycle",
            "parallel": "ddp",
        },
    ),
}
RESUME_EXAMPLES = {
    "unchanged": Example(summary="Go on as before", value={}),
    "longer": Example(summary="Train to 100 epochs in all", value={"epochs": 100}),
    "narrower": Example(summary="Go on with one device", value={"parallel": {"devices": 1}}),
}


def complete_schemas(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        schemas = document["components"]["schemas"]
        if "Problem" not in schemas:
            _add_problem(schemas)
            _inherit_descriptions(schemas)
            _add_security(document)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_problem(schemas: dict[str, Any]) -> None:
    """Routes refer to `Problem` by name, as FastAPI would list it under the wrong media type."""
    problem = Problem.model_json_schema(
        mode="serialization", ref_template="#/components/schemas/{model}"
    )
    schemas |= problem.pop("$defs") | {"Problem": problem}


def _add_security(document: dict[str, Any]) -> None:
    """Gives /docs its Authorize button. The routes declare nothing, since the gate checks."""
    description = "A key from `trainport keys create`. A service that has no keys needs none."
    scheme = {"type": "http", "scheme": "bearer", "description": description}
    document["components"]["securitySchemes"] = {"key": scheme}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if audience_of(method.upper(), path) != "anyone":
                operation["security"] = [{"key": []}]


def _inherit_descriptions(schemas: dict[str, Any]) -> None:
    """A field that a resolved spec narrows loses its description in pydantic."""
    for model in (ResolvedSpec, ResolvedScriptJob, ResolvedOptimizer, ResolvedParallel):
        base: Any = model.__base__
        inherited = {field.alias or name: field for name, field in base.model_fields.items()}
        for name, field in schemas[model.__name__]["properties"].items():
            field.setdefault("description", inherited[name].description)
