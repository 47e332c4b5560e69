"""/docs is enough to learn the API from, with no internet."""

import re

import pytest


@pytest.fixture
def document(service):
    return service.get("/openapi.json")


def operations(document):
    return [operation for methods in document["paths"].values() for operation in methods.values()]


def examples(document, path):
    content = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    return [example["value"] for example in content["examples"].values()]


def test_every_asset_of_the_docs_is_served_by_the_service(service):
    page = service.http.get("/docs")
    assets = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page.text)
    assert len(assets) == 4
    assert '"validatorUrl": null' in page.text
    assert not re.search("https?://", page.text)
    for asset in assets:
        assert re.match("/[a-z]", asset)
        assert service.call("GET", asset).content


def test_every_route_parameter_and_field_is_described(document):
    described = {}
    for operation in operations(document):
        described[operation["operationId"]] = operation
        for parameter in operation.get("parameters", []):
            described[f"{operation['operationId']}: {parameter['name']}"] = parameter
    for name, schema in document["components"]["schemas"].items():
        for field, details in schema.get("properties", {}).items():
            described[f"{name}.{field}"] = details
    assert "JobSpec.epochs" in described
    assert [name for name, part in described.items() if not part.get("description")] == []


def test_every_refusal_is_documented_as_a_problem_and_every_reference_resolves(service, document):
    for operation in operations(document):
        refusals = [reply for status, reply in operation["responses"].items() if status >= "4"]
        is_openais = operation["tags"] == ["OpenAI's protocol"]
        assert {kind for reply in refusals for kind in reply["content"]} == {
            "application/json" if is_openais else "application/problem+json"
        }
    schemas = document["components"]["schemas"]
    references = re.findall(
        r'#/components/schemas/([^"]+)', service.call("GET", "/openapi.json").text
    )
    assert set(references) == set(schemas)
    assert "HTTPValidationError" not in schemas


def test_the_stream_is_documented_and_worker_routes_stand_apart(document):
    stream = document["paths"]["/v1/jobs/{job_id}/stream"]["get"]
    assert "text/event-stream" in stream["responses"]["200"]["content"]
    for path, methods in document["paths"].items():
        for operation in methods.values():
            for_workers = re.match("/v1/workers/(sync|assignments|calls|links)", path) is not None
            assert (operation["tags"] == ["Worker protocol"]) == for_workers


def test_every_example_is_accepted_and_placed_as_it_is(service, document):
    worker = service.fake()
    for spec in examples(document, "/v1/jobs"):
        job_id = service.submit(spec)
        for changes in examples(document, "/v1/jobs/{job_id}/resume"):
            worker.exit(worker.take(), "failed")
            assert service.order("resume", job_id, **changes)["status"] == "running"
        worker.exit(worker.take())
