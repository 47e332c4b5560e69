"""Short tasks that need torch but no device. Each runs in a fresh fork, with capped memory."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from trainport.card import Card
from worker.channel import Channel
from worker.custom.workspace import Workspace
from worker.errands.check import check
from worker.errands.export import export
from worker.errands.predict import predict
from worker.faults import JobFailure
from worker.messages import SUCCEEDED, ErrandOrder, JobOrder
from worker.models import build_model, for_tensors
from worker.training.failures import explain
from worker.training.hardware import Hardware
from worker.training.seeds import seed_python

MEMORY_BYTES = 8 * 2**30
_COPIES_OF_WEIGHTS = 4


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    order = ErrandOrder.model_validate_json(channel.read_line())
    with _reported(channel, order.result.parent, order.threads):
        _cap_memory(MEMORY_BYTES + _COPIES_OF_WEIGHTS * order.weights.stat().st_size)
        _use_model(order)


def main_of_check(agent: socket.socket) -> None:
    channel = Channel(agent)
    order = JobOrder.model_validate_json(channel.read_line())
    with _reported(channel, order.scratch_dir, order.threads):
        _cap_memory(MEMORY_BYTES)
        check(order, order.scratch_dir / "result")


@contextmanager
def _reported(channel: Channel, scratch_dir: Path, threads: int) -> Iterator[None]:
    finished = SUCCEEDED
    try:
        torch.set_num_threads(threads)
        yield
    except BaseException as error:
        finished = explain(error, 0, scratch_dir, training=False)
    channel.finish(finished)


def _use_model(order: ErrandOrder) -> None:
    card = Card.model_validate_json(order.card.read_bytes())
    if card.format_version > Card.model_fields["format_version"].default:
        raise JobFailure("invalid_model", "A newer Trainport made this model. Upgrade this worker.")
    workspace = Workspace(order.result.parent, order.bundles)
    # As in training, since a user's model may draw tensors that its state does not hold.
    model = build_model(card, workspace, partial(_seed, (card.spec or {}).get("seed", 0)))
    model.load_state_dict(load_file(order.weights))
    model = for_tensors(model, card).eval().requires_grad_(False)
    if order.kind == "predict":
        predict(model, card, order, workspace.blame)
    else:
        export(model, card, order.result)


def _seed(seed: int) -> None:
    Hardware().seed(seed)
    seed_python(seed)


def _cap_memory(more_bytes: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + more_bytes
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
