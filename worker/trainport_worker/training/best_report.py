"""The report on the best weights. Only rank 0 keeps it.

It is made from the summaries of the validation that found those weights, so it takes no pass of its
own. It is put off until a checkpoint needs it, and travels in that.
"""

import traceback
from collections.abc import Callable
from functools import partial

from trainport.metadata import CustomInputs
from trainport.reports import Findings, Report
from trainport.resources import Epoch, JobWarning
from trainport_worker.data.dataset import Subset
from trainport_worker.data.showing import shown
from trainport_worker.data.source import Data
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.messages import RankRequest
from trainport_worker.tasks.task import Task
from trainport_worker.training.evaluation import Evaluation

_MAX_OWN_ROWS_READ = 1000


class BestReport:
    def __init__(self, task: Task, data: Data, request: RankRequest, channel: Channel) -> None:
        self._task = task
        self._data = data
        self._request = request
        self._channel = channel
        self._json = ""
        self._pending: Callable[[], Report] | None = None
        self._is_fitted = False
        if not isinstance(data.inputs, CustomInputs):
            self._fit_baseline(data.train)

    def take(self, found: Evaluation, record: Epoch, step: int) -> None:
        """These weights are the best so far."""
        if not self._is_fitted:
            # A user's dataset has to be read for its targets. That takes less than validating did.
            train, count = self._data.train, min(len(self._data.validation), _MAX_OWN_ROWS_READ)
            with self._channel.busy():
                self._fit_baseline(train.sample(count))
        self._pending = partial(self._make, found, record, step)

    def restore(self, stored: str) -> None:
        self._json = stored

    def as_json(self) -> str:
        """Empty if there is none."""
        if self._pending:
            self._json, self._pending = self._pending().model_dump_json(), None
        return self._json

    def _fit_baseline(self, train: Subset) -> None:
        self._task.fit_baseline(train)
        self._is_fitted = True

    def _make(self, found: Evaluation, record: Epoch, step: int) -> Report:
        data, asked = self._data, self._request.spec.dataset
        findings, warnings = Findings(), []
        try:
            findings = self._task.findings(data.validation, found.summaries)
            worst = shown(findings.worst, data, self._request)
            findings = findings.model_copy(update={"worst": worst})
        except Exception as error:  # No report is worth a run, as when an image has gone.
            traceback.print_exc()
            message = f"A part of this report could not be made: {error!s:.300}"
            warnings.append(JobWarning(code="report_incomplete", message=message))
        return Report(
            job_id=self._request.job_id,
            task=data.task,
            dataset=str(asked.validation) if self._request.files.validation else asked.id,
            rows=len(data.validation),
            epoch=record.epoch,
            step=step,
            loss=record.val_loss,
            metrics=record.metrics,
            warnings=warnings,
            **dict(findings),
        )
