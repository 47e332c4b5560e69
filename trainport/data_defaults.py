"""Fills in a job's `dataset`, and says what the rest of the job may assume of the data."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trainport.catalogue import IMAGE_SETS
from trainport.refusal import Refusal, suggest
from trainport.resources import ModelInfo
from trainport.spec import DatasetSpec, Part, TaskName

MAX_SYNTHETIC_VALUES = 2**28
_COMMON_OPTIONS = ("name", "limit", "validation")


@dataclass(frozen=True)
class Data:
    spec: DatasetSpec
    kind: str
    classes: int | None
    """None when the target is a number."""

    @property
    def task(self) -> TaskName:
        return "regression" if self.classes is None else "classification"


def given(part: Part) -> dict[str, Any]:
    """The fields of a part that have a value."""
    return {field: value for field, value in part if value is not None}


def refuse_other_options(path: str, part: Part, allowed: Collection[str], owner: str) -> None:
    for field in given(part):
        if field not in allowed:
            raise Refusal(f"{path}.{field}", f"This does not apply to {owner}. Remove it.")


def validation_rows(rows: int, fraction: float) -> int:
    """How many rows a fraction holds out: at least one, if it is above zero."""
    return max(1, round(rows * fraction)) if fraction else 0


def resolve_data(dataset: DatasetSpec) -> Data:
    if dataset.name == "synthetic":
        return _synthetic(dataset)
    if dataset.name in IMAGE_SETS:
        return _image_set(dataset, dataset.name)
    advice = suggest(dataset.name or "", ["synthetic", *IMAGE_SETS])
    problem = f"There is no dataset {dataset.name!r}." if dataset.name else "A name is required."
    raise Refusal("dataset.name", f"{problem} {advice}")


def fit_image_size(dataset: DatasetSpec, model: ModelInfo) -> DatasetSpec:
    """The dataset with an `image_size` that the model takes."""
    smallest, largest = model.min_image_size or 1, model.max_image_size
    size = dataset.image_size
    if size is None:
        size = max(IMAGE_SETS[str(dataset.name)].image_size, smallest)
        return dataset.model_copy(update={"image_size": largest or size})
    if size < smallest or (largest and size > largest):
        bound = "exactly" if smallest == largest else "at least"
        raise Refusal("dataset.image_size", f"{model.name} needs {bound} {smallest}.")
    return dataset


def _synthetic(dataset: DatasetSpec) -> Data:
    options = {"samples": 1000, "features": 10, "noise": 0.1, "classes": None, "validation": 0.0}
    refuse_other_options("dataset", dataset, [*_COMMON_OPTIONS, *options], "synthetic")
    filled: dict[str, Any] = options | given(dataset)
    if filled["samples"] * max(filled["features"], filled["classes"] or 1) > MAX_SYNTHETIC_VALUES:
        raise Refusal(
            "dataset.samples",
            f"Samples times features (or classes) may be at most {MAX_SYNTHETIC_VALUES:,}. "
            "Ask for fewer.",
        )
    if filled["validation"] == "held_out":
        raise Refusal("dataset.validation", "synthetic has no held-out part. Give a fraction.")
    _check_split(filled["samples"], filled["validation"])
    return Data(DatasetSpec(**filled), "arrays", dataset.classes)


def _image_set(dataset: DatasetSpec, name: str) -> Data:
    refuse_other_options("dataset", dataset, [*_COMMON_OPTIONS, "image_size", "augment"], name)
    filled: dict[str, Any] = {"validation": "held_out", "augment": False} | given(dataset)
    if filled["validation"] != "held_out":
        _check_split(IMAGE_SETS[name].rows, filled["validation"])
    return Data(DatasetSpec(**filled), "images", IMAGE_SETS[name].classes)


def _check_split(rows: int, fraction: float) -> None:
    if validation_rows(rows, fraction) >= rows:
        raise Refusal(
            "dataset.validation",
            f"This leaves none of the {rows:,} rows to train on. Lower it, or give 0 for none.",
        )
