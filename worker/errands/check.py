"""The check of a job's code, apart from any attempt."""

from pathlib import Path

from trainport.resources import DryRun, JobWarning
from worker.custom.check import check_code
from worker.messages import JobOrder
from worker.tasks import load_task
from worker.tasks.context import Context
from worker.training.hardware import Hardware
from worker.training.initial_model import initial_model


def check(order: JobOrder, path: Path) -> None:
    warnings: list[JobWarning] = []

    def warn(code: str, message: str) -> None:
        warnings.append(JobWarning(code=code, message=message))

    context = Context(order, Hardware(), warn)
    task = load_task(context)
    _, found = check_code(initial_model(task.card, context), task, context)
    path.write_text(DryRun(spec={}, warnings=warnings, check=found).model_dump_json(), "utf-8")
