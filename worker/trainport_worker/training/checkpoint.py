"""The checkpoint format: a safetensors file for each part, with the run's state in its header.

A tensor is its pieces in all the parts, joined along the first axis. A sharded run writes a part
for each rank, and what all ranks have alike is only in the first. Other runs write one part.
No random state is stored, because every draw is seeded from the job's seed and the step.
Version 1 has one part, no tensors of the task, no report, and fewer fields of the state.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainport_worker.runtime.errors import JobFailure
from trainport_worker.training.state import RunState
from trainport_worker.training.tensor_files import Deferred, Writable, write_tensors

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """What one rank holds of it."""

    state: RunState
    weights: Writable
    best_weights: Writable
    """Empty if there is no best epoch, or if `weights` are its weights."""
    optimizer: Writable
    """As `parameter name/key`."""
    scaler: dict[str, Any]
    task: Writable
    report: str = ""
    """On the best weights, as JSON. Empty if there is none."""

    def write(self, path: Path) -> None:
        sections = {
            "weights": self.weights,
            "best": self.best_weights,
            "optimizer": self.optimizer,
            "task": self.task,
        }
        tensors = {
            f"{section}/{name}": tensor
            for section, named in sections.items()
            for name, tensor in named.items()
        }
        header = {
            "format_version": str(FORMAT_VERSION),
            "state": self.state.model_dump_json(),
            "scaler": json.dumps(self.scaler),
            "report": self.report,
        }
        write_tensors(path, tensors, header)

    @classmethod
    def read(cls, parts: list[Path], rows_of: Callable[[str], slice | None]) -> "Checkpoint":
        """`rows_of` a weight's name are those to read of it and its optimizer's state, or None."""
        pieces: defaultdict[str, list[Tensor]] = defaultdict(list)
        headers = []
        for path in parts:
            with safe_open(path, framework="pt") as file:
                headers.append(file.metadata())
                if int(headers[-1]["format_version"]) > FORMAT_VERSION:
                    raise JobFailure(
                        "training_error",
                        "The job's checkpoint was written by a newer Trainport. Upgrade this "
                        "worker, then resume the job.",
                    )
                for key in file.offset_keys():
                    pieces[key].append(file.get_tensor(key))  # Mapped, and not yet read.
        sections: defaultdict[str, dict[str, Deferred]] = defaultdict(dict)
        for key, stored in pieces.items():
            section, _, name = key.partition("/")
            weight = name.rpartition("/")[0] if section == "optimizer" else name
            rows = rows_of(weight) if stored[0].dim() and section != "task" else None
            sections[section][name] = _joined(_cut(stored, rows) if rows else stored)
        return cls(
            state=RunState.model_validate_json(headers[0]["state"]),
            weights=sections["weights"],
            best_weights=sections["best"],
            optimizer=sections["optimizer"],
            task=sections["task"],
            scaler=json.loads(headers[0]["scaler"]),
            report=headers[0].get("report", ""),
        )


def _cut(pieces: list[Tensor], rows: slice) -> list[Tensor]:
    kept, first = [], 0
    for piece in pieces:
        kept.append(piece[max(0, rows.start - first) : max(0, rows.stop - first)])
        first += len(piece)
    return [piece for piece in kept if len(piece)] or kept[:1]


def _joined(pieces: list[Tensor]) -> Deferred:
    first = pieces[0]
    if len(pieces) == 1:
        return Deferred(first.dtype, tuple(first.shape), lambda: first)
    shape = (sum(map(len, pieces)), *first.shape[1:])
    return Deferred(first.dtype, shape, partial(torch.cat, pieces))
