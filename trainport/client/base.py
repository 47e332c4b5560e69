"""What all of the client's calls share: the connection, retries, pages and paths."""

import json
import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from trainport.addresses import DEFAULT_URL
from trainport.client.connection import Connection, Model, persist
from trainport.data_resources import Dataset
from trainport.errors import TrainportError
from trainport.groups import Comparison, Sweep
from trainport.resources import AT_REST, Job, Page

PAGE_SIZE = 1000
CODE_PARTS = ("model", "loss", "dataset", "script")
HELD_SECONDS = 30
_SETTLED = AT_REST | {"ready"}

Piece = TypeVar("Piece")
Awaited = TypeVar("Awaited", Job, Comparison, Sweep, Dataset)
StrPath = str | os.PathLike[str]


class Calls:
    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 30,
        retry_seconds: float = 15,
        reconnect_seconds: float = 900,
    ) -> None:
        address = url or os.environ.get("TRAINPORT_URL") or DEFAULT_URL
        key = os.environ.get("TRAINPORT_API_KEY") if api_key is None else api_key
        self._connection = Connection(address, key, timeout)
        self._retry_seconds = retry_seconds
        self._reconnect_seconds = reconnect_seconds

    @property
    def url(self) -> str:
        return self._connection.url

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, path: str, model: type[Model], **options: Any) -> Model:
        return persist(
            lambda: self._connection.read(method, path, model, **options), self._retry_seconds
        )

    def _pages(
        self, path: str, model: type[Page[Piece]], cursor: str, **params: Any
    ) -> Iterator[Piece]:
        params.setdefault("limit", PAGE_SIZE)
        while True:
            page = self._call("GET", path, model, params=params)
            yield from page.data
            if not page.has_more:
                return
            params["after"] = getattr(page.data[-1], cursor)

    def _wait(self, path: str, model: type[Awaited], timeout: float | None) -> Awaited:
        polls = self._polls(path, model, HELD_SECONDS, timeout)
        return next(found for found in polls if found.status in _SETTLED)

    def _polls(
        self, path: str, model: type[Awaited], every: float, timeout: float | None = None
    ) -> Iterator[Awaited]:
        """How it stands at least every so many seconds, and last of all when it is at rest."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def seconds_left() -> float:
            return max(0, deadline - time.monotonic())

        def poll() -> Awaited:
            held = round(min(every, seconds_left()), 3)
            params = {"wait": held}
            return self._connection.read("GET", path, model, params=params, held_seconds=held)

        while True:
            found = persist(poll, min(self._reconnect_seconds, seconds_left()))
            yield found
            if found.status in _SETTLED:
                return
            if not seconds_left():
                raise TimeoutError(f"{found.id} is still {found.status} after {timeout} s.")

    def _delete(self, path: str) -> None:
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            with self._connection.open("DELETE", path):
                pass

        try:
            persist(attempt, self._retry_seconds)
        except TrainportError as error:
            if error.status != 404 or tries == 1:  # Else it was our try whose reply got lost.
                raise


def path_of(kind: str, name: str, *rest: str) -> str:
    """The route of one job, dataset, file or worker, whatever characters its name has."""
    if not name:
        raise TrainportError("not_found", f"No {kind} is named. `trainport {kind}s` lists them.")
    # Unquoted, a part that is `..` would step up the path.
    parts = (quote(part, safe="", errors="replace") for part in (name, *rest))
    return f"/v1/{kind}s/" + "/".join(p if p.strip(".") else p.replace(".", "%2E") for p in parts)


def job_path(job_id: str, *rest: str) -> str:
    return path_of("job", job_id, *rest)


def with_body(body: object) -> dict[str, Any]:
    # NaN is sent as it is, so that the service can name the field that holds it.
    content = json.dumps(body, default=_plain)
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def with_key(request: dict[str, Any], idempotency_key: str | None) -> dict[str, Any]:
    """A submit or an upload that is safe to repeat."""
    key = {"Idempotency-Key": (idempotency_key or uuid.uuid4().hex).encode()}
    return request | {"headers": request["headers"] | key}


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # An array or a tensor, or one number from it.
        return value.tolist()
    if isinstance(value, BaseModel):  # Some defaults hold only for a field that is left out.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)
