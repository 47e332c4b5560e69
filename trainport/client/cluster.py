"""The calls that look at a cluster, take its workers out of use and keep it tidy."""

from datetime import timedelta

from trainport.client.base import Calls, path_of
from trainport.operations import Me, Pruned
from trainport.resources import Health, ModelInfo, Page, Worker


class ClusterCalls(Calls):
    def workers(self) -> list[Worker]:
        return list(self._pages("/v1/workers", Page[Worker], "id"))

    def drain(self, name: str) -> Worker:
        """Give the worker no new jobs until `undrain`."""
        return self._call("POST", path_of("worker", name, "drain"), Worker)

    def undrain(self, name: str) -> Worker:
        return self._call("POST", path_of("worker", name, "undrain"), Worker)

    def remove_worker(self, name: str) -> None:
        """Forget a worker that is offline."""
        self._delete(path_of("worker", name))

    def models(self) -> list[ModelInfo]:
        return list(self._pages("/v1/models", Page[ModelInfo], "name"))

    def health(self, *, live: bool = False) -> Health:
        """Raises if the database is away or the disk is full. With `live`, any answer will do."""
        return self._call("GET", "/healthz", Health, params={"live": live or None})

    def me(self) -> Me:
        """Whose key this client has, and what it may do."""
        return self._call("GET", "/v1/me", Me)

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> Pruned:
        """Delete the jobs that ended at least this long ago, with their files. Only for admins."""
        body = {"older_than_seconds": older_than.total_seconds(), "dry_run": dry_run}
        jobs = size_bytes = 0
        while True:
            done = self._call("POST", "/v1/prune", Pruned, json=body)
            jobs, size_bytes = jobs + done.jobs, size_bytes + done.size_bytes
            if not done.has_more:
                return Pruned(jobs=jobs, size_bytes=size_bytes)
