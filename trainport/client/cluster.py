"""The calls that look at a cluster and take its workers out of use."""

from trainport.client.base import Calls, path_of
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

    def health(self) -> Health:
        return self._call("GET", "/healthz", Health)
