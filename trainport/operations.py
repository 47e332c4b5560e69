"""What the routes for the caller, for webhooks and for pruning take and give."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from trainport.keys import Role
from trainport.resources import Epoch, JobError, JobStatus, Progress, Resource
from trainport.spec import Strict

DeliveryStatus = Literal["pending", "delivered", "failed"]


class Me(Resource):
    """The caller. On a service without keys, that is the admin `local`."""

    owner: str
    """Whose jobs, datasets and files the caller makes."""
    role: Role
    """A `user` may change only the owner's own. An `admin` may change all, and the cluster."""
    allow_code: bool
    """Whether the caller may submit jobs that run code: both the key and the service allow it."""
    max_devices: int | None
    """The most devices that the owner's jobs hold at once, or null for no limit."""


class EndedJob(Resource):
    """A job as it was when it ended."""

    id: str
    name: str | None
    owner: str
    tags: list[str]
    status: JobStatus
    status_reason: str | None
    error: JobError | None
    attempt: int
    progress: Progress
    best: Epoch | None


class WebhookPayload(Resource):
    """The body that a job's `webhook` is sent."""

    type: str
    timestamp: datetime
    data: EndedJob


class Delivery(Resource):
    """The call to a job's `webhook` for one of its ends."""

    id: str
    """Sent as `webhook-id`, the same in every try."""
    event_id: int
    """The job's `status` event that it tells of."""
    status: DeliveryStatus
    """`pending` until the target has answered with 2xx, or the service has given up."""
    tries: int
    """The calls made so far."""
    last_error: str | None
    """Why the latest call failed."""
    next_try_at: datetime | None
    """While it is pending, when the next call is due."""
    created_at: datetime
    """When the job ended."""
    finished_at: datetime | None
    """When it was delivered or given up."""


class WebhookSecret(Resource):
    """What an owner's webhooks are signed with."""

    owner: str
    """Whose jobs it is for."""
    secret: str
    """`whsec_` and base64, as the Standard Webhooks libraries take it."""
    previous_until: datetime | None
    """Until when calls also carry a signature by the secret before this one."""


class PruneRequest(Strict):
    """Which jobs to delete."""

    older_than_seconds: Annotated[float, Field(ge=0, le=1e10)]
    """Those that ended at least this long ago."""
    dry_run: bool = False
    """Only count them."""


class Pruned(Resource):
    """What was deleted, or in a dry run would be."""

    jobs: int
    """The number of jobs."""
    size_bytes: int
    """Their checkpoints and artifacts. Weights that another job started from stay with that one."""
    has_more: bool = False
    """Whether the call ran out of time. Repeat it for the rest."""
