"""Serves a model that answers with one forward pass. Requests that wait together share one."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from trainport.metadata import CustomInputs
from trainport_worker.data import batches_to_predict, joined, rows_at_once
from trainport_worker.models.model import Model
from trainport_worker.programs.serving.requests import Request, Rows
from trainport_worker.runtime.errors import JobFailure, is_out_of_memory
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.serving import LocalPredict
from trainport_worker.tasks import task_of

Arguments = tuple[Tensor, ...]


@dataclass
class _Waiting:
    request: Request
    rows: Rows
    batches: Iterator[Arguments]
    batch: Arguments = ()


class Forward:
    """Requests take turns batch by batch, so that a large file holds up no small request."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self._model = model
        self._hardware = hardware
        self._inputs = model.metadata.inputs
        self._waiting: deque[_Waiting] = deque()
        # A user's model may let one row affect another.
        self._most_rows = 0 if model.runs_users_code else rows_at_once(self._inputs)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def predict(self, order: LocalPredict, request: Request) -> None:
        rows = Rows(order, request)
        batches = batches_to_predict(rows.stored, rows.json_rows, self._inputs, self._hardware)
        self._queue(_Waiting(request, rows, batches))

    def take_turn(self) -> None:
        group = self._next_group()
        shared = None
        if len(group) > 1:
            # If they fail together, each is run by itself to find out whose fault it is.
            with suppress(Exception):
                shared = iter(self._run(joined([each.batch for each in group], self._inputs)))
        for each in group:
            with each.request.failing_alone():
                own = islice(shared, len(each.batch[0])) if shared else self._run(each.batch)
                each.rows.answer(own)
                self._queue(each)

    def _next_group(self) -> list[_Waiting]:
        group: list[_Waiting] = []
        rows = 0
        while self._waiting:
            rows += len(self._waiting[0].batch[0])
            if group and rows > self._most_rows:
                break
            each = self._waiting.popleft()
            each.request.end() if each.request.is_abandoned else group.append(each)
        return group

    def _queue(self, waiting: _Waiting) -> None:
        waiting.batch = next(waiting.batches, ())
        self._waiting.append(waiting) if waiting.batch else waiting.request.end()

    def _run(self, batch: Arguments) -> list[dict[str, Any]]:
        model, inputs = self._model, self._inputs
        try:
            outputs = model.as_called()(*batch)
        except Exception as error:
            # Any other rows have been checked against the metadata.
            if not isinstance(inputs, CustomInputs) or is_out_of_memory(error):
                raise
            assert model.setting.workspace is not None
            summary = model.setting.workspace.blame.summary(error)
            shapes = [tensor.shape for tensor in inputs.tensors]
            message = f"{summary}\nGive rows like the dataset's, of the shapes {shapes}."
            raise JobFailure("invalid_input", message) from error
        return list(task_of(model.metadata).predictions(outputs, model.metadata))
