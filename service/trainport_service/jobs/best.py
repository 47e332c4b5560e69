"""Which of a job's validations is the best: the one whose weights the worker has kept."""

from collections.abc import Iterable
from typing import TypeVar

from trainport.kinds import Metric, as_cost, best_by
from trainport.resources import Epoch, StepPoint
from trainport_service.tables import JobRow

Validation = TypeVar("Validation", bound=Epoch | StepPoint)


def metric_of(job: JobRow) -> Metric:
    return best_by(job.spec.get("task"))


def best_of(validations: Iterable[Validation | None], metric: Metric) -> Validation | None:
    """The first of equals."""
    costs = [
        (as_cost(metric, value), each)
        for each in validations
        if each and (value := ({"val_loss": each.val_loss} | each.metrics).get(metric)) is not None
    ]
    return min(costs, key=lambda pair: pair[0])[1] if costs else None
