"""A job as a run's parameters, tags and status: within MLflow's limits, and with no secret."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from mlflow.utils.validation import (
    MAX_ENTITY_KEY_LENGTH,
    MAX_PARAM_VAL_LENGTH,
    path_not_unique,
)

from trainport.resources import ENDED, JobStatus
from trainport.script_spec import HIDDEN, SHORTEST_HIDDEN
from trainport_service.tables import JobRow

JOB_ID = "trainport.job_id"
STATUS = "trainport.status"
STATUSES: dict[JobStatus, str] = {
    "queued": "SCHEDULED",
    "paused": "SCHEDULED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "cancelled": "KILLED",
}

_NO_PARAMETERS = {"name", "tags", "webhook"}
_PRIVATE_OF_PARTS = {"env", "env_from", "code"}
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.%-]+=[^\s'\"]+")
_UNFIT_FOR_A_KEY = re.compile(r"[^\w./ -]")
_DIGEST_CHARACTERS = 8


def key_for(name: str) -> str:
    """One that MLflow would refuse is mended, and gets a digest that keeps it apart from others."""
    key = _UNFIT_FOR_A_KEY.sub("_", name)
    if key == name and len(key) <= MAX_ENTITY_KEY_LENGTH and not path_not_unique(key):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_CHARACTERS]
    key = "/".join(filter(None, (part.strip(".") for part in key.split("/"))))
    return f"{key[: MAX_ENTITY_KEY_LENGTH - _DIGEST_CHARACTERS - 1]}_{digest}"


def parameters(job: JobRow) -> dict[str, str]:
    """None until it starts, since its worker decides some, and MLflow lets none change."""
    if not job.attempt and job.status not in ENDED:
        return {}
    spec = {name: part for name, part in job.spec.items() if name not in _NO_PARAMETERS}
    return {key_for(name): _value(job, text) for name, text in _flat(spec)}


def tags(job: JobRow) -> dict[str, str]:
    found = {
        JOB_ID: job.id,
        STATUS: job.status,
        "mlflow.user": job.owner,
        "trainport.attempt": str(job.attempt),
        "trainport.group_id": job.group_id,
        "trainport.status_reason": job.status_reason if job.status in ENDED else None,
        "trainport.error_code": job.error and job.error.code,
        "trainport.error": job.error and job.error.message,
        "trainport.tags": ", ".join(job.spec["tags"]),
    } | {key_for(f"tag.{tag}"): "true" for tag in job.spec["tags"]}
    return {key: _value(job, text) for key, text in found.items() if isinstance(text, str) and text}


def _flat(part: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in part.items():
        if value is None or (path.count(".") == 1 and name in _PRIVATE_OF_PARTS):
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{path}{name}.")
        elif path + name == "script.args":
            yield path + name, shlex.join(value)
        else:
            yield (
                path + name,
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            )


def _value(job: JobRow, text: str) -> str:
    secrets = job.submitted_spec.get("script", {}).get("env", {}).values()
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= SHORTEST_HIDDEN else text
    text = text[: 2 * MAX_PARAM_VAL_LENGTH].replace("\0", "")
    text = _URL_SECRETS.sub(HIDDEN, text) if "://" in text else text
    return text if len(text) <= MAX_PARAM_VAL_LENGTH else text[: MAX_PARAM_VAL_LENGTH - 1] + "…"
