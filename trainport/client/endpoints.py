"""The calls that give a model a stable name. `predict` takes that name in place of a job's id."""

from typing import TypedDict, Unpack

from trainport.client.base import Calls, path_of, with_body
from trainport.client.results import WORK_SECONDS
from trainport.endpoints import Endpoint
from trainport.errors import TrainportError
from trainport.resources import Page


class EndpointSettings(TypedDict, total=False):
    """As `trainport.endpoints.EndpointSpec` describes them."""

    devices: int
    idle_seconds: int | None


class EndpointCalls(Calls):
    def deploy(self, name: str, job_id: str, **settings: Unpack[EndpointSettings]) -> Endpoint:
        """Serve a job's weights under `name`, as a new version. It returns once they are warm."""
        body = with_body({"job": job_id, **settings})
        return self._call(
            "PUT", path_of("endpoint", name), Endpoint, held_seconds=WORK_SECONDS, **body
        )

    def rollback(self, name: str, version: int | None = None) -> Endpoint:
        """Serve this version again, by default the one that the present one replaced."""
        if version is None:  # Named here, lest a repeated call go back twice.
            found = self.endpoint(name)
            replaced = {each.version: each.replaced for each in found.versions}
            if (version := replaced[found.version]) not in replaced:
                detail = (
                    f"{name} keeps no version before {found.version}. Name one, or deploy a job."
                )
                raise TrainportError("no_earlier_version", detail)
        path, body = path_of("endpoint", name, "rollback"), with_body({"version": version})
        return self._call("POST", path, Endpoint, held_seconds=WORK_SECONDS, **body)

    def endpoint(self, name: str) -> Endpoint:
        return self._call("GET", path_of("endpoint", name), Endpoint)

    def endpoints(self) -> list[Endpoint]:
        return self._call("GET", "/v1/endpoints", Page[Endpoint]).data

    def delete_endpoint(self, name: str) -> None:
        self._delete(path_of("endpoint", name))
