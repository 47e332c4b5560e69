"""The check of a job's code, apart from any attempt."""

from pathlib import Path

from trainport.resources import DryRun, JobWarning
from trainport_worker.data import load_task
from trainport_worker.data.context import Context
from trainport_worker.programs.code_check import check_code
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import JobRequest
from trainport_worker.training.initial_model import initial_model


def check(request: JobRequest, path: Path) -> None:
    warnings: list[JobWarning] = []

    def warn(code: str, message: str) -> None:
        warnings.append(JobWarning(code=code, message=message))

    context = Context(request, Hardware(), warn)
    task = load_task(context)
    _, found = check_code(initial_model(task.metadata, context), task, context)
    path.write_text(DryRun(spec={}, warnings=warnings, check=found).model_dump_json(), "utf-8")
