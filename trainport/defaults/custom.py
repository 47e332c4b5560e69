"""Completes the parts of a job that are the user's own code, without running any of it."""

from typing import TypeVar

from trainport.defaults.parts import (
    CODE_OPTIONS,
    COMMON_DATASET_OPTIONS,
    USUAL_VALIDATION,
    Data,
    refuse_other_options,
)
from trainport.refusal import Refusal
from trainport.spec import CodePart, DatasetSpec

Kind = TypeVar("Kind", bound=CodePart)


def split_class(name: str) -> tuple[str, str]:
    """The module and the name in it, from `a.b:C`, `a.b.C` or `a/b.py:C`."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if ":" in name:
        module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    return module, attribute


def resolve_code(field: str, part: Kind) -> Kind:
    if bool(part.code) == bool(part.bundle):
        raise Refusal(
            f"{field}.code",
            "Give either `code`, the source text, or `bundle`, the id of an archive sent to POST "
            "/v1/files. `trainport submit` fills them in from `code_file` or --bundle.",
        )
    module, attribute = split_class(part.class_ or "")
    if part.bundle and not (module and attribute.isidentifier()):
        raise Refusal(f"{field}.class", "Name the module and the class, as in `models.net:Net`.")
    if part.code and part.class_ and not part.class_.isidentifier():
        raise Refusal(f"{field}.class", "With `code`, give the name of the class alone, as `Net`.")
    return part.model_copy(update={"args": part.args or {}})


def resolve_custom_dataset(dataset: DatasetSpec) -> Data:
    options = [*COMMON_DATASET_OPTIONS, *CODE_OPTIONS, "validation_args", "classes"]
    refuse_other_options("dataset", dataset, options, "a custom dataset")
    has_held_out = dataset.validation_args is not None
    validation = dataset.validation
    if validation is None:
        validation = "held_out" if has_held_out else USUAL_VALIDATION
    if validation != "held_out" if has_held_out else isinstance(validation, str):
        raise Refusal(
            "dataset.validation",
            "A custom dataset is validated on a fraction of its rows, or on what "
            "`validation_args` makes. Give one of the two.",
        )
    filled = resolve_code("dataset", dataset).model_copy(update={"validation": validation})
    return Data(filled, "custom", range(dataset.classes or 0) or None)
