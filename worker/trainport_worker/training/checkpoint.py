"""The checkpoint format: one safetensors file, with the run's state as JSON in its header.

No random state is stored, because every draw is seeded from the job's seed and the step.
Version 2 adds the task's tensors, and fields of the state that have defaults.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainport_worker.runtime.errors import JobFailure
from trainport_worker.training.state import RunState

FORMAT_VERSION = 2
Tensors = dict[str, Tensor]


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Copies on the CPU that safetensors takes: it refuses channels-last and tied tensors."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


@dataclass(frozen=True)
class Checkpoint:
    state: RunState
    weights: Tensors
    best_weights: Tensors
    """Empty if there is no best epoch, or if `weights` are its weights."""
    optimizer: Tensors
    scaler: dict[str, Any]
    task: Tensors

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
        }
        save_file(tensors, path, header)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        sections: dict[str, Tensors] = {"weights": {}, "best": {}, "optimizer": {}, "task": {}}
        with safe_open(path, framework="pt") as file:
            header = file.metadata()
            if int(header["format_version"]) > FORMAT_VERSION:
                raise JobFailure(
                    "training_error",
                    "The job's checkpoint was written by a newer Trainport. Upgrade this worker, "
                    "then resume the job.",
                )
            for key in file.offset_keys():
                section, _, name = key.partition("/")
                sections[section][name] = file.get_tensor(key)
        return cls(
            state=RunState.model_validate_json(header["state"]),
            weights=sections["weights"],
            best_weights=sections["best"],
            optimizer=sections["optimizer"],
            task=sections["task"],
            scaler=json.loads(header["scaler"]),
        )
