"""What the service and the mirror's process say to each other, as lines of JSON."""

from pydantic import BaseModel


class Order(BaseModel):
    """Bring this job's run up to date."""

    job_id: str
    experiment_id: str | None
    """Where its run was last seen."""


class Mirrored(BaseModel):
    experiment_id: str
    event_id: int | None
    """The job's last event at the time; None if the job has been deleted."""


class Failed(BaseModel):
    cause: str
    is_of_job: bool
    """Other jobs may yet get through."""
