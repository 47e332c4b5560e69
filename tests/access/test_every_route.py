"""Every route of the application, called by every kind of caller.

The routes come from the application, and one that is not named here must be closed: to all but
users and admins if it reads, and to all but admins if it does not.
"""

import json
import re

from fastapi.routing import iter_route_contexts

from tests.openai_protocol.scripted import tuned_through_openai
from tests.service.samples import ARRAY_METADATA, TABLE
from tests.support.cluster import TINY_JOB
from trainport.keys import new_secret
from trainport.settings import ServiceSettings
from trainport_service.access.keyring import Keyring
from trainport_service.app import create_app
from trainport_service.database.opening import open_database
from trainport_service.runtime import Runtime

STRANGERS = {"none", "bad", "revoked"}
USERS = {"user", "other user", "admin"}
WORKERS = {"worker", "other worker"}

PUBLIC = r"GET /(|healthz|docs(/oauth2-redirect)?|openapi\.json|(static-offline-docs|dashboard)/.*)"
ADMITTED = {
    PUBLIC: STRANGERS | USERS | WORKERS,
    r"POST /v1/workers/sync": WORKERS,
    r"\w+ /v1/workers/(assignments|calls)/.*": {"worker"},
    r"POST /v1/(jobs|datasets|files|webhook-secret/rotate|jobs/\{job_id\}/predict)": USERS,
    r"POST /v1/jobs/\{job_id\}/evaluate": USERS,
    r"\w+ /v1/workers/links/.*": WORKERS,
    r"POST /v1/endpoints/\{name\}/predict": USERS,
    r"POST /v1/(jobs|endpoints)/\{\w+\}/recommend": USERS,
    r"(PUT|POST|DELETE) /v1/endpoints/.*": {"user", "admin"},
    r"POST /v1/jobs/\{job_id\}/(cancel|pause|resume)": {"user", "admin"},
    r"POST /v1/(comparisons|sweeps)": USERS,
    r"POST /v1/(comparisons|sweeps)/\{\w+\}/cancel": {"user", "admin"},
    r"DELETE /v1/(jobs|datasets|files|comparisons|sweeps)/\{\w+\}": {"user", "admin"},
    r"POST /openai/v1/(files|fine_tuning/jobs|chat/completions)": USERS,
    r"POST /openai/v1/fine_tuning/jobs/.*/(cancel|pause|resume)": {"user", "admin"},
    r"DELETE /openai/v1/(files|models)/.*": {"user", "admin"},
    r"GET /openai/v1/files/.*/content": {"user", "admin"},
    r"GET .*": USERS,
    r".*": {"admin"},
}


def routes(folder):
    settings = ServiceSettings(data_dir=folder, database_url=None)
    with open_database(settings) as database:
        runtime = Runtime(database, settings)
        app = create_app(runtime, Keyring(runtime, None))
    found = {
        (method, route.path + ("" if route.methods else "/{mounted}"))
        for route in iter_route_contexts(app.routes)
        for method in set(route.methods or ["GET"]) - {"HEAD"}
    }
    return sorted(found, key=lambda route: (route[0] == "DELETE", route))


def test_each_route_admits_exactly_those_whom_it_should(team, tmp_path, meanwhile):
    worker = team.fake("holder", extras=["onnx"])
    user, revoked = team.member("alice"), team.new_key("alice", "admin")
    team.revoke(revoked)

    ended = user.post("/v1/jobs", json=TINY_JOB).json()["id"]
    assignment = worker.take()
    worker.put_artifact(assignment, "model.safetensors")
    worker.put_artifact(assignment, "model.json", json.dumps(ARRAY_METADATA).encode())
    worker.exit(assignment)
    worker.link()
    user.put("/v1/endpoints/1", json={"job": ended}).raise_for_status()
    export = meanwhile(user.get, f"/v1/jobs/{ended}/artifacts/model.onnx")
    call = worker.take_call()
    team.submit(TINY_JOB)
    upload = {"file": ("table.csv", TABLE)}
    ids = {
        "job_id": ended,
        "call_id": call.id,
        "assignment_id": worker.take().id,
        "dataset_id": user.post("/v1/datasets", files=upload).json()["id"],
        "file_id": user.post("/v1/files", files=upload).json()["id"],
    }
    nowhere = {"job": TINY_JOB | {"parallel": {"workers": ["absent"]}}}
    ids["comparison_id"] = user.post("/v1/comparisons", json=nowhere).json()["id"]
    swept = nowhere | {"parameters": {"seed": [1]}}
    ids["sweep_id"] = user.post("/v1/sweeps", json=swept).json()["id"]
    openai_ids = tuned_through_openai(team, user)
    # Those who may delete come last.
    callers = {
        "none": team.calling_with(None),
        "bad": team.calling_with(new_secret()),
        "revoked": team.calling_with(revoked),
        "other worker": team.fake("other").http,
        "worker": worker.http,
        "other user": team.member("bob"),
        "user": user,
        "admin": team.http,
    }
    documented = team.get("/openapi.json")["paths"]

    bodies = {"PUT /v1/endpoints/{name}": {"job": ended}}

    expected, seen = {}, {}
    for method, template in routes(tmp_path):
        route = f"{method} {template}"
        admitted = next(who for pattern, who in ADMITTED.items() if re.fullmatch(pattern, route))
        known = (openai_ids if template.startswith("/openai/") else ids).get
        path = re.sub(r"\{(\w+).*?\}", lambda match, known=known: known(match[1], "1"), template)
        for kind, client in callers.items():
            status = client.request(method, path, json=bodies.get(route)).status_code
            seen[route, kind] = status if status in (401, 403, 500) else "in"
            expected[route, kind] = "in" if kind in admitted else 401 if kind in STRANGERS else 403
        if operation := documented.get(template, {}).get(method.lower()):
            assert ("security" in operation) == ("none" not in admitted), route
    assert seen == expected
    walked = {re.sub(r":\w+\}", "}", route) for route, _ in seen}
    assert walked > {f"{verb.upper()} {path}" for path in documented for verb in documented[path]}
    worker.fail(call, "scripted")
    export.result()
