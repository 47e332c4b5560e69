"""The calls that keep a service tidy."""

from datetime import timedelta

from trainport.client.base import Calls
from trainport.operations import Pruned


class UpkeepCalls(Calls):
    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> Pruned:
        """Delete the jobs that ended at least this long ago, with their files. Only for admins."""
        body = {"older_than_seconds": older_than.total_seconds(), "dry_run": dry_run}
        jobs = size_bytes = 0
        while True:
            done = self._call("POST", "/v1/prune", Pruned, json=body)
            jobs, size_bytes = jobs + done.jobs, size_bytes + done.size_bytes
            if not done.has_more:
                return Pruned(jobs=jobs, size_bytes=size_bytes)
