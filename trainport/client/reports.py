"""The calls that say how good a job's model is."""

from trainport.client.base import Calls, job_path, with_body
from trainport.client.results import WORK_SECONDS
from trainport.reports import Report


class ReportCalls(Calls):
    def report(self, job_id: str) -> Report:
        """The kept weights on the validation rows: metrics, a baseline, classes, the worst rows."""
        return self._call("GET", job_path(job_id, "report"), Report)

    def evaluate(self, job_id: str, dataset_id: str) -> Report:
        """The same on all rows of another upload. It waits while a worker scores them."""
        path, body = job_path(job_id, "evaluate"), with_body({"dataset": dataset_id})
        return self._call("POST", path, Report, held_seconds=WORK_SECONDS, **body)
