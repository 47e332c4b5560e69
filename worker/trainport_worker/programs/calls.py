"""Worker calls: short tasks that need torch but no device. Each has a fork with capped memory."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from trainport.metadata import FORMAT_VERSION, ModelMetadata
from trainport_worker.models import model_kind
from trainport_worker.models.model import Setting
from trainport_worker.programs.check import dry_run
from trainport_worker.programs.estimate import profile
from trainport_worker.programs.export import export_merged, export_onnx
from trainport_worker.programs.failures import explain
from trainport_worker.programs.predict import predict
from trainport_worker.runtime import hub
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import SUCCEEDED, EstimateRequest, JobRequest, ModelRequest
from trainport_worker.runtime.workspace import Workspace

MEMORY_BYTES = 8 * 2**30
_COPIES_OF_WEIGHTS = 4
_USES = {"predict": predict, "export": export_onnx, "merge": export_merged}


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = ModelRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.result.parent, request.threads):
        _use_model(request)


def main_of_check(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = JobRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.scratch_dir, request.threads):
        _cap_memory(MEMORY_BYTES)
        (request.scratch_dir / "result").write_text(dry_run(request).model_dump_json(), "utf-8")


def main_of_estimate(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = EstimateRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.scratch_dir, request.threads):
        _cap_memory(MEMORY_BYTES)
        (request.scratch_dir / "result").write_text(profile(request).model_dump_json(), "utf-8")


@contextmanager
def _reported(channel: Channel, scratch_dir: Path, threads: int) -> Iterator[None]:
    finished = SUCCEEDED
    try:
        torch.set_num_threads(threads)
        yield
    except BaseException as error:
        finished = explain(error, 0, scratch_dir, training=False)
    channel.finish(finished)


def _use_model(request: ModelRequest) -> None:
    metadata = ModelMetadata.model_validate_json(request.metadata.read_bytes())
    if metadata.format_version > FORMAT_VERSION:
        raise JobFailure("invalid_model", "A newer Trainport made this model. Upgrade this worker.")
    size_bytes = request.weights.stat().st_size
    if metadata.model.lora:
        base = hub.locate(metadata.model, request.data_root, weights=True)
        size_bytes += sum(path.stat().st_size for path in base.glob("*.safetensors"))
    _cap_memory(MEMORY_BYTES + _COPIES_OF_WEIGHTS * size_bytes)
    setting = Setting(
        # As in training, since a user's model may draw tensors that its state does not hold.
        seed=(metadata.spec or {}).get("seed", 0),
        workspace=Workspace(request.result.parent, request.bundles),
        data_root=request.data_root,
        has_saved_state=True,
        merges=request.kind != "predict",
    )
    model = model_kind(metadata)(metadata, setting)
    model.load_saved_state(load_file(request.weights))
    model.module.eval().requires_grad_(False)
    _USES[request.kind](model, request)


def _cap_memory(more_bytes: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + more_bytes
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
