"""Requests drawn from the OpenAPI document, valid and not, get replies that it describes.

FUZZ_EXAMPLES and FUZZ_SEED make a longer run, which needs `--timeout 0`.
"""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.openai_protocol.scripted import queued_through_openai
from tests.service.conftest import Service
from tests.service.samples import TABLE_METADATA
from tests.support.cluster import TINY_JOB
from tests.support.uploads import houses, upload

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "4"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
schemathesis.serializer.alias("application/x-ndjson", "text/plain")
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With only a scripted worker, no drawn job runs or downloads anything."""
    with Service(tmp_path_factory.mktemp("fuzzed"), allow_code=True, lease_seconds=3600) as running:
        yield running


def create_one_of_each(service):
    """Ids for the paths, since a drawn one gets no further than a 404."""

    def created(path, **request):
        return service.call("POST", path, **request).json()["id"]

    worker = service.fake(extras=["huggingface", "llm"])
    worker.link(always={"prediction": "a", "probabilities": {"a": 0.75, "b": 0.25}})
    service.call(
        "PUT", "/v1/endpoints/known", json={"job": service.trained(worker, TABLE_METADATA)}
    )
    service.call("POST", "/v1/workers/fake/drain")
    sweep = {"job": TINY_JOB, "parameters": {"optimizer.lr": [0.1, 0.01]}}
    return {
        "job_id": service.submit(TINY_JOB),
        "name": "known",
        "dataset_id": upload(service, houses(30)),
        "file_id": created("/v1/files", files={"file": ("net.py", b"pass")}),
        "sweep_id": created("/v1/sweeps", json=sweep),
        "comparison_id": created("/v1/comparisons", json={"job": TINY_JOB}),
    }


def fuzz(operation, ids):
    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(mode) for mode in GenerationMode), st.booleans())
    def call(case, is_known):
        if is_known:
            case.path_parameters |= {name: ids[name] for name in ids.keys() & case.path_parameters}
        case.call_and_validate(checks=CHECKS)

    call()


def operations_of(service):
    document = service.call("GET", "/openapi.json").json()
    del document["paths"]["/v1/jobs/{job_id}/stream"]  # It stays open.
    for methods in document["paths"].values():
        for operation in methods.values():
            given = operation.get("parameters", [])
            operation["parameters"] = [p for p in given if p["name"] not in ("wait", "follow")]
    for name in ("JobSpec", "ScriptJobSpec"):
        # The service would call it.
        del document["components"]["schemas"][name]["properties"]["webhook"]
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=service.url)
    found = [result.ok() for result in schema.get_all_operations()]
    return sorted(found, key=lambda operation: operation.method.upper() == "DELETE")


def test_no_request_gives_a_server_error_or_a_reply_outside_the_document(service):
    ids, openai_ids = create_one_of_each(service), queued_through_openai(service.http)
    operations = operations_of(service)
    assert len(operations) > 40
    for operation in operations:
        fuzz(operation, openai_ids if operation.path.startswith("/openai/") else ids)
    assert "Traceback" not in service.service.output()
