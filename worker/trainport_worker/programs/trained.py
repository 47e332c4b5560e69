"""Rebuilds a job's model from its artifacts, for an export or to be served."""

import resource
from pathlib import Path

import psutil
from safetensors.torch import load_file

from trainport.metadata import FORMAT_VERSION, ModelMetadata
from trainport_worker.models.model import Model
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure

MEMORY_BYTES = 8 * 2**30
_COPIES_OF_WEIGHTS = 4


def read_metadata(path: Path) -> ModelMetadata:
    metadata = ModelMetadata.model_validate_json(path.read_bytes())
    if metadata.format_version > FORMAT_VERSION:
        raise JobFailure("invalid_model", "A newer Trainport made this model. Upgrade this worker.")
    return metadata


def seed_of(metadata: ModelMetadata) -> int:
    """As in training, since a user's model may draw tensors that its state does not hold."""
    seed: int = (metadata.spec or {}).get("seed", 0)
    return seed


def restore(model: Model, weights: Path | None) -> None:
    if weights:
        model.load_saved_state(load_file(weights))
    model.module.eval().requires_grad_(False)


def cap_memory_for(metadata: ModelMetadata, weights: Path | None, data_root: Path | None) -> None:
    size_bytes = weights.stat().st_size if weights else 0
    if metadata.model.lora or not weights:
        base = hub.locate(metadata.model, data_root, weights=True)
        size_bytes += sum(path.stat().st_size for path in base.glob("*.safetensors"))
    cap_memory(MEMORY_BYTES + _COPIES_OF_WEIGHTS * size_bytes)


def cap_memory(more_bytes: int, given: int = resource.getrlimit(resource.RLIMIT_DATA)[0]) -> None:
    """Never above the limit that the worker was `given`."""
    cap = psutil.Process().memory_info().data + more_bytes
    if given != resource.RLIM_INFINITY:
        cap = min(cap, given)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
