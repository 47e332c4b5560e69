"""Completes the `dataset` of a job on an upload, from its manifest alone."""

from collections.abc import Mapping
from dataclasses import replace

from trainport.defaults.columns import choose_columns, find_column, input_columns
from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    TARGET_OPTIONS,
    Data,
    choose_validation,
    refuse_other_options,
)
from trainport.defaults.splits import check_split
from trainport.defaults.targets import (
    ResolvedTarget,
    check_labels,
    check_same_type,
    resolve_target,
    target_classes,
)
from trainport.kinds import TASKS, TaskName, default_task
from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport.spec import DatasetSpec, JobSpec


def resolve_upload(spec: JobSpec, manifests: Mapping[str, Manifest]) -> Data:
    scaled = spec.dataset.scale_target
    data = _by_kind(spec.dataset.model_copy(update={"scale_target": None}), spec.task, manifests)
    warnings = check_split(data.spec, manifests[str(spec.dataset.id)])
    data = replace(data, warnings=[*data.warnings, *warnings])
    if data.target in ("class", "labels"):
        if scaled is not None:
            raise Refusal("dataset.scale_target", "This does not apply to classes. Remove it.")
        return data
    # A loss such as Poisson's or a percentage error means something only in the target's own units.
    scaled = spec.loss.name != "custom" if scaled is None else scaled
    return replace(data, spec=data.spec.model_copy(update={"scale_target": scaled}))


def _by_kind(
    dataset: DatasetSpec, task: TaskName | None, manifests: Mapping[str, Manifest]
) -> Data:
    if dataset.name:
        raise Refusal("dataset.name", "A dataset has a name or an id. Remove one of them.")
    manifest, other = manifests[str(dataset.id)], manifests.get(str(dataset.validation))
    if other and other.kind != manifest.kind:
        raise Refusal(
            "dataset.validation",
            f"That upload is of the kind {other.kind}. Give one of the kind {manifest.kind}.",
        )
    if manifest.kind == "images":
        return _images(dataset, task, manifest, other)
    return (_table if manifest.kind == "table" else _arrays)(dataset, task, manifest, other)


def _table(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> Data:
    dataset, warnings = choose_columns(dataset, manifest)
    kind = "text" if dataset.text else "ratings" if dataset.user else "table"
    if kind == "ratings" and task and TASKS[task].target != "number":
        raise Refusal("task", "A rating is predicted as a number. Remove `task`, or give ranking.")
    if other:
        for name in input_columns(dataset):
            check_same_type(find_column(manifest, "dataset", name), other)
    task = default_task("number") if kind == "ratings" else task
    target = resolve_target(dataset, task, manifest, other)
    validation = choose_validation(dataset, target.rows)
    filled = target.dataset.model_copy(update={"validation": validation})
    warnings += target.warnings
    return Data(filled, kind, target.classes, warnings=warnings, target_kind=target.kind)


def _arrays(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> Data:
    refuse_other_options("dataset", dataset, COMMON_DATASET_OPTIONS, "arrays")
    facts = manifest.arrays
    if facts is None or facts.y is None:
        raise Refusal("dataset.id", "Its y has several values for each row. Upload one with one.")
    classes, shape = target_classes(facts.y, task), facts.x_shape[1:]
    if other and other.arrays:
        if other.arrays.x_shape[1:] != shape or not other.arrays.y:
            raise Refusal(
                "dataset.validation", f"Give an upload whose rows have the shape {shape} and one y."
            )
        check_labels(classes, other.arrays.y.values)
        if classes is None:
            target_classes(other.arrays.y, default_task("number"))
    filled = dataset.model_copy(update={"validation": choose_validation(dataset, manifest.rows)})
    if len(shape) == 3 and shape[1] == shape[2]:
        return Data(filled, "arrays", classes, image_size=shape[1], row_shape=shape)
    return Data(filled, "arrays", classes, row_shape=shape)


def _images(
    dataset: DatasetSpec, task: TaskName | None, manifest: Manifest, other: Manifest | None
) -> Data:
    options = [*COMMON_DATASET_OPTIONS, "image_size", "augment", "fit"]
    if manifest.columns:
        refuse_other_options("dataset", dataset, [*options, *TARGET_OPTIONS], "images")
    else:
        refuse_other_options("dataset", dataset, options, "images without a table")
    facts = manifest.images
    assert facts is not None
    if dataset.target or dataset.label_separator or not manifest.classes:
        target = resolve_target(dataset, task, manifest, other)
    else:
        if other:
            check_labels(manifest.classes, other.classes)
        target = ResolvedTarget(dataset, "class", manifest.classes, manifest.rows, [])
    rows = min(target.rows, manifest.rows - facts.held_out_rows)
    validation = choose_validation(dataset, rows, has_held_out=facts.held_out_rows > 0)
    told = ["images_cropped"] * (not dataset.fit) + ["folders_and_table"] * (not dataset.target)
    return Data(
        target.dataset.model_copy(update={"validation": validation}),
        "images",
        target.classes,
        min(facts.width, facts.height),
        warnings=target.warnings + [each for each in manifest.warnings if each.code in told],
        target_kind=target.kind,
    )
