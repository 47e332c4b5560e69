"""What the rules for the different parts of a job share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainport.kinds import Target
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import DatasetSpec, Part

COMMON_DATASET_OPTIONS = ("name", "id", "limit", "validation")
TARGET_OPTIONS = ("target", "label_separator", "split_by")
USUAL_VALIDATION = 0.1
CODE_OPTIONS = ("name", "code", "bundle", "class", "args")


@dataclass(frozen=True)
class Data:
    """A completed `dataset`, and what the rest of the job may assume of it."""

    spec: DatasetSpec
    kind: str
    classes: Sequence[int | str] | None
    """None when the target is a number."""
    image_size: int | None = None
    """The images' own size. Arrays have one if they are shaped like square images."""
    row_shape: Sequence[int] = ()
    """Of uploaded arrays."""
    rows: int = 0
    """Of chats or pairs; or about how many users a log has."""
    warnings: list[JobWarning] = field(default_factory=list)
    target_kind: Target | None = None
    """Where neither `kind` nor `classes` tells it."""

    @property
    def target(self) -> Target | None:
        """None for a custom dataset, as only its code can tell."""
        if self.target_kind:
            return self.target_kind
        if self.kind == "custom" and self.classes is None:
            return None
        by_kind: dict[str, Target] = {"chats": "text", "pairs": "pair", "interactions": "item"}
        return by_kind.get(self.kind, "number" if self.classes is None else "class")


def given(part: Part) -> dict[str, Any]:
    """The fields of a part that have a value, by the names that users write."""
    return {name: value for name, value in part.model_dump().items() if value is not None}


def refuse_other_options(path: str, part: Part, allowed: Collection[str], owner: str) -> None:
    for name in given(part):
        if name not in allowed:
            raise Refusal(f"{path}.{name}", f"This does not apply to {owner}. Remove it.")


def validation_rows(rows: int, fraction: float) -> int:
    """How many rows a fraction holds out: at least one, if it is above zero."""
    return max(1, round(rows * fraction)) if fraction else 0


def choose_validation(
    dataset: DatasetSpec, rows: int, *, has_held_out: bool = False, usual: float = USUAL_VALIDATION
) -> float | str:
    validation = dataset.validation
    if validation is None:
        validation = "held_out" if has_held_out else usual
    if validation == "held_out" and not has_held_out:
        raise Refusal("dataset.validation", "This dataset has no held-out part. Give a fraction.")
    if isinstance(validation, float) and validation_rows(rows, validation) >= rows:
        raise Refusal(
            "dataset.validation",
            f"This leaves none of the {rows:,} rows to train on. Lower it, or give 0 for none.",
        )
    return validation


def some(names: Sequence[object], shown: int = 5) -> str:
    more = len(names) - shown
    return ", ".join(repr(name)[:80] for name in names[:shown]) + f" and {more} more" * (more > 0)
