"""Worker calls: short tasks that need torch but no device. Each has a fork with capped memory."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trainport_worker.models import model_kind
from trainport_worker.models.model import Setting
from trainport_worker.programs.check import dry_run
from trainport_worker.programs.estimate import profile
from trainport_worker.programs.evaluate import evaluate_upload
from trainport_worker.programs.export import export_merged, export_onnx
from trainport_worker.programs.failures import explain
from trainport_worker.programs.trained import (
    MEMORY_BYTES,
    cap_memory,
    cap_memory_for,
    read_metadata,
    restore,
    seed_of,
)
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.messages import (
    SUCCEEDED,
    EstimateRequest,
    EvaluationRequest,
    JobRequest,
    ModelRequest,
)
from trainport_worker.runtime.workspace import Workspace

_USES = {"export": export_onnx, "merge": export_merged}


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = ModelRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.result.parent, request.threads):
        _use_model(request)


def main_of_check(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = JobRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.scratch_dir, request.threads):
        cap_memory(MEMORY_BYTES)
        (request.scratch_dir / "result").write_text(dry_run(request).model_dump_json(), "utf-8")


def main_of_estimate(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = EstimateRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.scratch_dir, request.threads):
        cap_memory(MEMORY_BYTES)
        (request.scratch_dir / "result").write_text(profile(request).model_dump_json(), "utf-8")


def main_of_evaluation(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = EvaluationRequest.model_validate_json(channel.read_line())
    with _reported(channel, request.scratch_dir, request.threads):
        report = evaluate_upload(request)
        (request.scratch_dir / "result").write_text(report.model_dump_json(), "utf-8")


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
    metadata = read_metadata(request.metadata)
    cap_memory_for(metadata, request.weights, request.data_root)
    setting = Setting(
        seed=seed_of(metadata),
        workspace=Workspace(request.result.parent, request.bundles),
        data_root=request.data_root,
        has_saved_state=True,
        merges=True,
    )
    model = model_kind(metadata)(metadata, setting)
    restore(model, request.weights)
    _USES[request.kind](model, request)
