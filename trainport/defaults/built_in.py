"""Completes the `dataset` of a job on synthetic data or on one of torchvision's sets."""

from typing import Any

from trainport.catalogue import IMAGE_SETS
from trainport.defaults.parts import (
    COMMON_DATASET_OPTIONS,
    Data,
    choose_validation,
    given,
    refuse_other_options,
)
from trainport.refusal import Refusal, suggest
from trainport.spec import DatasetSpec

BUILT_IN = ("synthetic", *IMAGE_SETS)
MAX_SYNTHETIC_VALUES = 2**28


def resolve_built_in(dataset: DatasetSpec) -> Data:
    name = dataset.name
    if name and name.startswith("ds_"):
        raise Refusal("dataset.name", "This is an upload's id. Give it as dataset.id.")
    if name is None or name not in BUILT_IN:
        problem = f"There is no dataset {name!r}." if name else "Give a name, or an upload's id."
        own = " For your own data, give the id of an upload to POST /v1/datasets." * bool(name)
        raise Refusal("dataset.name", f"{problem} {suggest(name or '', BUILT_IN)}{own}")
    if isinstance(dataset.validation, str) and dataset.validation != "held_out":
        raise Refusal("dataset.validation", "An upload validates only an upload. Give a fraction.")
    return _synthetic(dataset) if name == "synthetic" else _image_set(dataset, name)


def _synthetic(dataset: DatasetSpec) -> Data:
    options = {"samples": 1000, "features": 10, "noise": 0.1, "classes": None}
    refuse_other_options("dataset", dataset, [*COMMON_DATASET_OPTIONS, *options], "synthetic")
    if isinstance(dataset.features, list):
        raise Refusal("dataset.features", "For synthetic, give the number of inputs in a row.")
    filled: dict[str, Any] = options | given(dataset)
    classes = dataset.classes or 0
    if max(filled["samples"], classes) * max(filled["features"], classes) > MAX_SYNTHETIC_VALUES:
        raise Refusal(
            "dataset.samples",
            f"Samples times features, and either times classes, may be at most "
            f"{MAX_SYNTHETIC_VALUES:,}. Ask for fewer.",
        )
    filled["validation"] = choose_validation(dataset, filled["samples"], usual=0.0)
    return Data(DatasetSpec(**filled), "arrays", range(classes) or None)


def _image_set(dataset: DatasetSpec, name: str) -> Data:
    options = [*COMMON_DATASET_OPTIONS, "image_size", "augment"]
    refuse_other_options("dataset", dataset, options, name)
    known = IMAGE_SETS[name]
    validation = choose_validation(dataset, known.rows, has_held_out=True)
    filled = dataset.model_copy(update={"validation": validation})
    return Data(filled, "images", range(known.classes), known.image_size)
