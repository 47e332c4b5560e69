"""Has a worker score a job's model on another upload, once that is known to fit."""

from pathlib import Path

from sqlmodel import Session

from trainport.defaults.language import resolve_language
from trainport.defaults.parts import some
from trainport.defaults.targets import check_holds_labels
from trainport.kinds import TASKS, is_language
from trainport.labels import separators_in
from trainport.manifest import Column, Manifest, are_alike
from trainport.metadata import ArrayInputs, ModelMetadata
from trainport.protocol import MAX_CALL_SECONDS
from trainport.refusal import Refusal, suggest
from trainport.reports import Report
from trainport.resources import JobError, JobWarning
from trainport.spec import DatasetSpec, LossSpec, ResolvedSpec
from trainport_service.errors import Rejection, no_such, quoted
from trainport_service.jobs import inputs
from trainport_service.jobs.results import WEIGHTS
from trainport_service.predictions.rows import MAX_FILE_ROWS
from trainport_service.runtime import Runtime
from trainport_service.serving.state import Target
from trainport_service.storage import Upload
from trainport_service.tables import DatasetRow, InheritedRow, JobRow
from trainport_service.worker_calls.asking import ask_about_job
from trainport_service.worker_calls.pending import Needs

_READING = {
    *("target", "label_separator", "features", "text", "user", "item", "min_target"),
    *("prompt", "completion", "chosen", "rejected", "max_length", "too_long"),
}


async def evaluate(service: Runtime, target: Target, dataset_id: str) -> Report:
    trained, manifest, first_weights = await service.read(
        _look_up, service.settings.data_root, target.job_id, dataset_id
    )
    try:
        spec = _spec_for(trained, target, dataset_id, manifest)
    except Refusal as refusal:
        raise Refusal("dataset", refusal.message) from None
    extras = frozenset(filter(None, [spec.model.extra]))
    needs = Needs("evaluate", extras, code=spec.runs_code)
    with service.call_limiter.place():
        answer = await ask_about_job(
            service, spec, None, needs, MAX_CALL_SECONDS, Report, first_weights
        )
    if isinstance(answer, JobError):
        if answer.code in ("invalid_data", "invalid_input"):
            raise Refusal("dataset", answer.message)
        detail = f"The worker could not evaluate ({answer.code}): {answer.message}"
        raise Rejection(502, "errand_failed", detail)
    if dataset_id != trained.dataset.id:
        return answer
    message = "The model was trained on this upload, so these scores are too good. Use other rows."
    warning = JobWarning(code="validation_overlap", message=message)
    return answer.model_copy(update={"warnings": [*answer.warnings, warning]})


def _look_up(
    session: Session, root: Path | None, job_id: str, dataset_id: str
) -> tuple[ResolvedSpec, Manifest, Upload | None]:
    if (job := session.get(JobRow, job_id)) is None:
        raise no_such("job", job_id)
    spec, first = ResolvedSpec.model_validate(job.spec), None
    row = session.get(InheritedRow, {"job_id": job_id, "name": WEIGHTS})
    if row and is_language(spec.task):
        first = Upload(row.file_id, row.sha256, row.size_bytes)
    manifest = inputs.manifest_of(session, root, "dataset", dataset_id)
    upload = session.get(DatasetRow, spec.dataset.id) if spec.dataset.id else None
    if upload and upload.manifest and spec.dataset.target:
        _check_unit(spec.dataset.target, manifest, upload.manifest)
    return spec, manifest, first


def _check_unit(target: str, manifest: Manifest, training: Manifest) -> None:
    """A model records only its inputs' units, so the target's is known while its upload is."""
    own, theirs = manifest.column(target), training.column(target)
    if own and own.spelling and theirs and (mismatch := own.spelling.mismatch(theirs.spelling)):
        raise Refusal("dataset", f"Its column {quoted(target)} {mismatch}. Convert it.")


def _spec_for(
    trained: ResolvedSpec, target: Target, dataset_id: str, manifest: Manifest
) -> ResolvedSpec:
    """A job that would go on from this one, with all of the upload's rows and a plain loss."""
    metadata, kind = target.metadata, TASKS[target.metadata.task]
    if metadata.raw_outputs or metadata.inputs.kind == "custom":
        detail = (
            "This job has a custom dataset, or outputs of its own, and is scored only on its own "
            "validation rows. See its report."
        )
        raise Rejection(409, "not_evaluable", detail)
    reading = trained.dataset.model_dump(include=_READING) if trained.dataset.id else {}
    dataset = DatasetSpec(id=dataset_id, validation=0, **reading)
    changes = {
        "dataset": dataset,
        "loss": trained.loss if kind.is_language else LossSpec(),
        "task": metadata.task,
        "model": metadata.model,
        "init_from": target.job_id,
        "precision": "fp32",
    }
    spec = trained.model_copy(update=changes)
    if manifest.rows > MAX_FILE_ROWS:
        raise Refusal("dataset", f"It has more than {MAX_FILE_ROWS:,} rows. Upload a sample.")
    if kind.is_language:
        return spec.model_copy(update={"dataset": resolve_language(spec, manifest, None).spec})
    _check_inputs(metadata, manifest, dataset.target)
    if kind.target == "item" and not dataset.target:
        return spec
    column = _target_column(dataset, manifest, metadata)
    if column and kind.target == "labels" and not (dataset.label_separator or column.lists):
        found = separators_in([str(value) for value in column.values or ()]) or ["|"]
        dataset = dataset.model_copy(update={"label_separator": found[0]})
    return spec.model_copy(update={"dataset": dataset})


def _check_inputs(metadata: ModelMetadata, manifest: Manifest, target: str | None) -> None:
    kind = metadata.inputs.kind if metadata.inputs.kind in ("images", "arrays") else "table"
    if manifest.kind != kind:
        raise Refusal("dataset", f"It is of the kind {manifest.kind}. Give one of the kind {kind}.")
    if isinstance(metadata.inputs, ArrayInputs) and manifest.arrays:
        shape, wanted = manifest.arrays.x_shape[1:] or [1], metadata.inputs.shape
        if shape != wanted:
            raise Refusal("dataset", f"Each row of x has the shape {shape}. Give it {wanted}.")
    present = {column.name: column for column in manifest.columns}
    needed = [*metadata.columns, *filter(None, [target])]
    if absent := [name for name in needed if name not in present]:
        advice = suggest(absent[0], present.keys() - needed)
        advice = advice if advice.startswith("Did you mean") else "Upload a file that has them."
        raise Refusal("dataset", f"It lacks the model's columns {some(absent, 10)}. {advice}")
    for name, kind_in_training in metadata.columns.items():
        column = present[name]
        if not are_alike(column.type, kind_in_training):
            raise Refusal(
                "dataset",
                f"Its column {quoted(name)} has the type {column.type}, and training's had "
                f"{kind_in_training}. Upload it again with that in `types`.",
            )
        if column.spelling and (mismatch := column.spelling.mismatch(metadata.spellings.get(name))):
            raise Refusal("dataset", f"Its column {quoted(name)} {mismatch}. Convert it.")


def _target_column(
    dataset: DatasetSpec, manifest: Manifest, metadata: ModelMetadata
) -> Column | None:
    """None for the folders of images."""
    column = manifest.arrays.y if manifest.arrays else manifest.column(dataset.target or "")
    kind = TASKS[metadata.task].target
    if column is None:
        if not manifest.classes:
            raise Refusal("dataset", "It has no target for each row. Lay it out as training's was.")
    elif kind == "labels":
        check_holds_labels(column, "dataset")
    elif not column.distinct:
        raise Refusal("dataset", f"Its column {quoted(column.name)} is empty. Fill in the targets.")
    elif column.lists or (kind != "class" and column.type != "number"):
        wanted = "one class" if kind == "class" else "a number"
        raise Refusal(
            "dataset",
            f"The model predicts {wanted}, which the column {quoted(column.name)} does not hold. "
            "Correct it, or upload it with `types`.",
        )
    return column
