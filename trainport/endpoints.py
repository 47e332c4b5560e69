"""Endpoints: stable names for trained models."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from trainport.data_resources import Prediction
from trainport.resources import Page, Resource
from trainport.spec import JobId, Strict

NAME_PATTERN = "^[a-z0-9][a-z0-9._-]{0,62}$"
VERSION_HEADER = "Trainport-Version"
MAX_ENDPOINTS = 1000
MAX_VERSIONS = 20
DEFAULT_IDLE_SECONDS = 900

EndpointStatus = Literal["ready", "loading", "idle", "waiting", "failed"]


class EndpointSpec(Strict):
    """What an endpoint serves. A setting that is left out stays as it was."""

    job: JobId
    """The job whose present weights it serves."""
    devices: Annotated[int, Field(ge=0, le=1)] = 0
    """0 is a process on a worker's CPU. 1 holds a device, which counts in the owner's quota."""
    idle_seconds: Annotated[int, Field(ge=1, le=10**9)] | None = DEFAULT_IDLE_SECONDS
    """After this long without a request it gives up its memory and its device. Null is never."""


class RollbackRequest(Strict):
    """Which version to go back to."""

    version: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    """By default the one that the present one replaced."""


class EndpointVersion(Resource):
    """A job's weights as they were when the version was made."""

    version: int
    """Its number, from 1."""
    replaced: int | None
    """The version that answered until this one was made, to which a rollback from it leads."""
    job_id: str
    """The job."""
    kind: str
    """What its model takes, such as `table`, `images` or `chat`: `inputs.kind` of `model.json`."""
    created_at: datetime
    """When it was made."""


class Endpoint(Resource):
    """A name under which a model answers."""

    name: str
    """Its name."""
    owner: str
    """Who made it, and may change it."""
    status: EndpointStatus
    """`ready`: the model is warm. `idle`: the next request loads it. `waiting`: it lacks a worker
    or a device. `failed`: the model could not be loaded, which each request tries again."""
    status_reason: str | None
    """Why it waits, or has failed."""
    version: int
    """The version that answers."""
    job_id: str
    """That version's job."""
    kind: str
    """What that version's model takes."""
    devices: int
    """0 on a CPU, or 1."""
    idle_seconds: int | None
    """How long it stays warm after a request; null for ever."""
    worker: str | None
    """The worker that has the model."""
    versions: list[EndpointVersion]
    """The versions that are kept, newest first."""
    created_at: datetime
    """When it was made."""
    updated_at: datetime
    """When its version or a setting last changed."""


class EndpointPredictions(Page[Prediction]):
    """An endpoint's answers."""

    version: int
    """The version that gave them."""
