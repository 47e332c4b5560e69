"""What all of the client's calls share: the connection, retries, pages and paths."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from trainport.connection import DEFAULT_URL, Connection, Model, persist
from trainport.errors import TrainportError
from trainport.resources import Page

PAGE_SIZE = 1000
CODE_PARTS = ("model", "loss", "dataset", "script")
HELD_SECONDS = 30

Piece = TypeVar("Piece")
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


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # An array or a tensor, or one number from it.
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)
