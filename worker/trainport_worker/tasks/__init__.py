"""Tasks: what is learnt from the rows, by which loss, and how it is measured and predicted."""

from trainport.metadata import ModelMetadata
from trainport_worker.runtime.registry import find_kinds
from trainport_worker.tasks.own_outputs import OwnOutputs
from trainport_worker.tasks.task import Task

TASKS = find_kinds(__name__, Task)  # type: ignore[type-abstract]


def task_of(metadata: ModelMetadata) -> type[Task]:
    return OwnOutputs if metadata.raw_outputs else TASKS[metadata.task]
