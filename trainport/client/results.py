"""The calls that use what a job has produced."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar, Unpack

import httpx

from trainport.client.base import Calls, StrPath, job_path, path_of, with_body
from trainport.client.connection import Connection, Interruption, Outage, persist
from trainport.client.forms import Form, OnProgress, Reading, given
from trainport.data_resources import Prediction
from trainport.endpoints import NAME_PATTERN
from trainport.errors import TrainportError
from trainport.files import atomic
from trainport.ranking import Id, Recommendation
from trainport.refusal import suggest
from trainport.resources import Artifact, Page

EXPORTS = ("model.onnx", "huggingface.tar")
# The service has limits of its own for reading rows and for a worker's answer, and says which
# has passed. This one is only for a service that has gone silent.
WORK_SECONDS = 3 * 3600

Inputs = StrPath | Iterable[Any]
Result = TypeVar("Result")


class Predicting(Reading, total=False):
    """Also how a language model writes, as `trainport.language.GenerationOptions` describes."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: Sequence[str] | str | None
    seed: int | None
    base: bool | None


class ResultCalls(Calls):
    def artifacts(self, job_id: str) -> list[Artifact]:
        return list(self._pages(job_path(job_id, "artifacts"), Page[Artifact], "name"))

    def download(self, job_id: str, name: str = "model.safetensors", *, to: StrPath = ".") -> Path:
        """Save an artifact as the file `to`, or in it if that is a folder, and return its path.

        The file appears only once it is whole and has the hash that the service recorded.
        The first request for `model.onnx` or `huggingface.tar` waits while a worker makes it.
        """
        hashes = self._hashes(job_id)
        if name not in hashes and name not in EXPORTS:
            raise _no_artifact(job_id, name, hashes)
        path = Path(to) / Path(name).name if Path(to).is_dir() else Path(to)
        return self._download(job_id, name, hashes, path)

    def download_all(self, job_id: str, *names: str, to: StrPath = ".") -> list[Path]:
        """Save all the artifacts, or the files and folders `names`, below the folder `to`."""
        hashes, chosen = self._hashes(job_id), dict[str, Path]()
        for asked in names or [""]:
            inside(Path(to), asked)
            folder = asked and asked.rstrip("/") + "/"
            found = [name for name in hashes if name == asked or name.startswith(folder)]
            if asked and not found and asked not in EXPORTS:
                raise _no_artifact(job_id, asked, hashes)
            chosen |= {name: inside(Path(to), name) for name in found or filter(None, [asked])}
        return [self._download(job_id, name, hashes, path) for name, path in chosen.items()]

    def _download(self, job_id: str, name: str, hashes: dict[str, str], path: Path) -> Path:
        source, held = job_path(job_id, "artifacts", name), WORK_SECONDS * (name in EXPORTS)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            with partial.open("wb") as file:
                sha256 = _fetch(self._connection, source, held, file, Outage(self._retry_seconds))
            if sha256 != (hashes.get(name) or self._hashes(job_id).get(name)):
                detail = f"{name} arrived damaged, or was replaced meanwhile. Try again."
                raise TrainportError("hash_mismatch", detail)
        return path

    def predict(
        self,
        job_id: str,
        inputs: Inputs,
        *,
        keep: Sequence[str] | str = (),
        on_progress: OnProgress | None = None,
        **reading: Unpack[Predicting],
    ) -> list[Prediction]:
        """A prediction for each of some rows, or of the rows or images in a file or folder.

        `job_id` may be an endpoint's name. A string is a path, so give one prompt as `[prompt]`.
        The columns in `keep` become fields of each prediction.
        """
        request = _request(inputs, {"keep": keep, **reading}, on_progress)
        page = self._predict(job_id, request, httpx.Response.read)
        return self._connection.parse(Page[Prediction], page).data

    def predict_to_csv(
        self,
        job_id: str,
        inputs: Inputs,
        to: StrPath,
        *,
        keep: Sequence[str] | str = (),
        on_progress: OnProgress | None = None,
        **reading: Unpack[Predicting],
    ) -> Path:
        """The same as the CSV file `to`, which is never held in memory and appears only whole."""
        path = Path(to)
        if path.is_dir():
            raise TrainportError("invalid_path", f"{path} is a folder. Name a file for the CSV.")
        if isinstance(inputs, str | os.PathLike) and Path(inputs).resolve() == path.resolve():
            raise TrainportError("invalid_path", f"{path} holds the inputs. Name another file.")
        request = _request(inputs, {"keep": keep, "format": "csv", **reading}, on_progress)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            partial.touch()  # A folder that cannot be written to is found before the work.
            self._predict(job_id, request, lambda reply: _save(reply, partial))
        return path

    def recommend(
        self,
        job_id: str,
        users: Iterable[Id] | None = None,
        *,
        items: Iterable[Id] | None = None,
        k: int = 10,
        exclude_seen: bool = True,
    ) -> list[Recommendation]:
        """The best `k` items for each of `users`, or those most like each of `items`.

        `job_id` is a ranking job's, or an endpoint's name.
        """
        body: dict[str, Any] = {"k": k, "exclude_seen": exclude_seen}
        for name, ids in {"users": users, "items": items}.items():
            if ids is not None:
                body[name] = [ids] if isinstance(ids, Id) else list(ids)
        path = _model_path(job_id, "recommend")
        page = Page[Recommendation]
        return self._call("POST", path, page, held_seconds=WORK_SECONDS, **with_body(body)).data

    def _hashes(self, job_id: str) -> dict[str, str]:
        return {artifact.name: artifact.sha256 for artifact in self.artifacts(job_id)}

    def _predict(
        self,
        job_id: str,
        request: Callable[[], dict[str, Any]],
        take: Callable[[httpx.Response], Result],
    ) -> Result:
        path = _model_path(job_id, "predict")

        def attempt() -> Result:
            with self._connection.open(
                "POST", path, held_seconds=WORK_SECONDS, **request()
            ) as reply:
                return take(reply)

        return persist(attempt, self._retry_seconds)


def _no_artifact(job_id: str, name: str, known: Iterable[str]) -> TrainportError:
    advice = suggest(name, [*known, *EXPORTS]) if known else "It has produced none yet."
    return TrainportError("not_found", f"{job_id} has no artifact {name!r}. {advice}")


def inside(folder: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        detail = f"{name!r} would lie outside {folder}, so it is not saved."
        raise TrainportError("invalid_path", detail)
    return folder / relative


def _model_path(model: str, action: str) -> str:
    is_name = re.match(NAME_PATTERN, model) and not model.startswith("job_")
    return path_of("endpoint" if is_name else "job", model, action)


def _fetch(connection: Connection, source: str, held: float, file: BinaryIO, outage: Outage) -> str:
    """Goes on where a connection broke, and returns the SHA-256 of what came."""
    digest, etag = hashlib.sha256(), ""
    while True:
        rest = {"Range": f"bytes={file.tell()}-", "If-Range": etag} if etag and file.tell() else {}
        try:
            with connection.open("GET", source, held_seconds=held, headers=rest) as reply:
                goes_on = reply.status_code == httpx.codes.PARTIAL_CONTENT
                if not goes_on:
                    digest, etag = hashlib.sha256(), reply.headers.get("ETag", "")
                    file.truncate(file.seek(0))
                for chunk in reply.iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
                    if goes_on:
                        outage.end()
        except Interruption as interruption:
            outage.endure(interruption)
        else:
            outage.end()
            return digest.hexdigest()


def _request(
    inputs: Inputs, options: dict[str, Any], on_progress: OnProgress | None
) -> Callable[[], dict[str, Any]]:
    """Makes the request afresh for each try."""
    if isinstance(inputs, str | os.PathLike):
        return Form(inputs, options, on_progress).request
    body = with_body({"inputs": _rows(inputs), **given(options)})
    return lambda: body


def _rows(inputs: Iterable[Any]) -> list[Any]:
    # A dict or a data frame would be taken, unnoticed, for the list of its columns' names.
    if hasattr(inputs, "keys") or hasattr(inputs, "columns") or isinstance(inputs, bytes):
        raise TypeError(
            'Give a list of rows, such as [row] or frame.to_dict("records"), or a path.'
        )
    return [_without_nan(row) if isinstance(row, dict) else row for row in inputs]


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """Data frames mark a missing value with NaN, which JSON does not have."""
    return {k: None if isinstance(v, float) and v != v else v for k, v in row.items()}


def _save(reply: httpx.Response, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(reply.iter_bytes())
