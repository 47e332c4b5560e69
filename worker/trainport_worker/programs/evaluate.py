"""A trained model's report on another upload."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.kinds import TASKS as KINDS
from trainport.metadata import ModelMetadata
from trainport.reports import Baseline, Report
from trainport.resources import JobWarning
from trainport_worker.data import rows_at_once, source_of
from trainport_worker.data.dataset import Subset
from trainport_worker.data.showing import shown
from trainport_worker.models import model_kind
from trainport_worker.models.model import Model, Setting
from trainport_worker.programs.trained import cap_memory_for, read_metadata, restore, seed_of
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import EvaluationRequest
from trainport_worker.tasks import TASKS
from trainport_worker.tasks.task import Task

_CHATS_AT_ONCE = 4
_NEVER = 100  # So far below any other logit, a label is as good as impossible.


def evaluate_upload(request: EvaluationRequest) -> Report:
    """The job comes as one that would go on from it, with `init_from`, on that upload."""
    files, warnings = request.files, []
    assert files.parent_metadata is not None
    trained = read_metadata(files.parent_metadata)
    cap_memory_for(trained, files.weights, request.data_root)

    def warn(code: str, message: str) -> None:
        warnings.append(JobWarning(code=code, message=message))

    context, is_language = Context(request, Hardware(), warn), KINDS[trained.task].is_language
    data = source_of(context).evaluation(trained.model_copy())
    task = TASKS[trained.task](data, context)
    setting = Setting(
        seed=seed_of(trained),
        workspace=context.workspace,
        data_root=request.data_root,
        has_saved_state=not is_language or request.first_weights is not None,
    )
    model = model_kind(trained)(trained, setting)
    summarize = _summarizer(model, task, _CHATS_AT_ONCE if is_language else None)
    update: dict[str, object] = {}
    if is_language:
        restore(model, request.first_weights)
        task.inspect(model)
        task.prepare(summarize)
        if KINDS[trained.task].target == "text":
            metrics = task.metrics(summarize(data.validation))
            update["baseline"] = Baseline(description="the model before this job", metrics=metrics)
    restore(model, files.weights)
    summaries = summarize(data.validation)
    findings = task.findings(data.validation, summaries)
    update["worst"] = shown(findings.worst, data, request)
    return Report(
        job_id=request.spec.init_from,
        task=trained.task,
        dataset=request.spec.dataset.id,
        rows=len(data.validation),
        epoch=trained.epoch,
        step=trained.step,
        metrics=task.metrics(summaries),
        warnings=warnings,
        **dict(findings) | update,
    )


def _summarizer(model: Model, task: Task, at_once: int | None) -> Callable[[Subset], Tensor]:
    @torch.no_grad()
    def summarize(subset: Subset) -> Tensor:
        chunks = subset.indices.split(at_once or rows_at_once(model.metadata.inputs))
        subset.dataset.prefetch(iter(chunks), training=False)
        module, summaries = model.as_called().eval(), []
        for indices in chunks:
            inputs, targets = task.load(subset.dataset, indices, training=False)
            outputs = module(*inputs)
            if task.metadata.classes:
                outputs = _widened(outputs, model.metadata, task.metadata.outputs)
            summaries.append(task.summarize(outputs, targets).float())
        return torch.cat(summaries)

    return summarize


def _widened(outputs: Tensor, trained: ModelMetadata, width: int) -> Tensor:
    """A score for each class, also for those that the model has never seen and never predicts."""
    outputs = outputs.reshape(len(outputs), -1)
    if trained.outputs == 1:
        outputs = F.pad(outputs, (1, 0))
    never = outputs.amin(1, keepdim=True).clamp(max=0) - _NEVER
    return torch.cat([outputs, never.expand(-1, width - outputs.shape[1])], dim=1)
