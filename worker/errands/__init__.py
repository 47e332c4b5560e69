"""Short tasks that need torch but no device. Each runs in a fresh fork, with capped memory."""

import resource
import socket
import traceback

import psutil
import torch
from safetensors.torch import load_file

from trainport.card import Card
from trainport.protocol import Exited
from worker.channel import Channel
from worker.errands.export import export
from worker.errands.predict import predict
from worker.faults import JobFailure
from worker.messages import ErrandOrder, Finished
from worker.models import build_model
from worker.training.failures import explain

MEMORY_BYTES = 8 * 2**30
_COPIES_OF_WEIGHTS = 4


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    order = ErrandOrder.model_validate_json(channel.read_line())
    finished = Finished(exit=Exited(outcome="succeeded"))
    try:
        _cap_memory(MEMORY_BYTES + _COPIES_OF_WEIGHTS * order.weights.stat().st_size)
        torch.set_num_threads(order.threads)
        _run(order)
    except BaseException as error:
        traceback.print_exc()
        finished = explain(error, 0, order.result.parent, training=False)
    channel.finish(finished)


def _run(order: ErrandOrder) -> None:
    card = Card.model_validate_json(order.card.read_bytes())
    if card.format_version > Card.model_fields["format_version"].default:
        raise JobFailure("invalid_model", "A newer Trainport made this model. Upgrade this worker.")
    model = build_model(card).eval().requires_grad_(False)
    model.load_state_dict(load_file(order.weights))
    if order.rows:
        predict(model, card, order.rows, order.keep, order.result)
    else:
        export(model, card, order.result)


def _cap_memory(more_bytes: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + more_bytes
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
