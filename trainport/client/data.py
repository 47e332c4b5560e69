"""The calls for users' own datasets, files and code."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from trainport.client.base import Calls, StrPath, path_of, with_body, with_key
from trainport.client.connection import Model, persist
from trainport.client.forms import BLOCK_BYTES, Form, OnProgress, Reading, given
from trainport.data_resources import Dataset, File
from trainport.errors import TrainportError
from trainport.files import sha256_of
from trainport.resources import FieldError, Page

DATASETS_PAGE_SIZE = 100
# Once a file has arrived, the service syncs it before it answers.
STORED_BYTES_PER_SECOND = 10**7
LISTING_SECONDS = 300


class DataCalls(Calls):
    def upload_dataset(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        on_progress: OnProgress | None = None,
        idempotency_key: str | None = None,
        **reading: Unpack[Reading],
    ) -> Dataset:
        """Send a file or a folder, and return the dataset once it is ready.

        Of a folder, hidden files are left out and links are followed.
        """
        form = Form(path, {"name": name, **reading}, on_progress)
        return self._once_read(self._send("dataset", Dataset, form, idempotency_key, wait=0))

    def register_dataset(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        idempotency_key: str | None = None,
        **reading: Unpack[Reading],
    ) -> Dataset:
        """The same for a `path` under the service's `--data-root`, which is not sent."""
        return self._name_dataset({"path": str(path), "name": name, **reading}, idempotency_key)

    def import_dataset(
        self,
        url: str,
        *,
        name: str | None = None,
        idempotency_key: str | None = None,
        **reading: Unpack[Reading],
    ) -> Dataset:
        """The same for `s3://...` or `hf://datasets/...`, which the service fetches itself."""
        return self._name_dataset({"url": url, "name": name, **reading}, idempotency_key)

    def dataset(self, dataset_id: str) -> Dataset:
        return self._call("GET", path_of("dataset", dataset_id), Dataset)

    def datasets(self) -> Iterator[Dataset]:
        """The datasets, newest first, fetched as they are consumed."""
        return self._pages("/v1/datasets", Page[Dataset], "id", limit=DATASETS_PAGE_SIZE)

    def delete_dataset(self, dataset_id: str) -> None:
        self._delete(path_of("dataset", dataset_id))

    def upload_file(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        on_progress: OnProgress | None = None,
        idempotency_key: str | None = None,
    ) -> File:
        """Send a file that jobs use as it is, such as weights to start from."""
        if Path(path).expanduser().is_dir():
            raise TrainportError("invalid_path", f"{path} is a folder. Name one file in it.")
        return self._send("file", File, Form(path, {"name": name}, on_progress), idempotency_key)

    def file(self, file_id: str) -> File:
        return self._call("GET", path_of("file", file_id), File)

    def files(self) -> Iterator[File]:
        """The files, newest first, fetched as they are consumed."""
        return self._pages("/v1/files", Page[File], "id")

    def delete_file(self, file_id: str) -> None:
        self._delete(path_of("file", file_id))

    def with_bundle(
        self,
        spec: Mapping[str, Any],
        folder: StrPath,
        *,
        start: StrPath = ".",
        on_progress: OnProgress | None = None,
    ) -> dict[str, Any]:
        """A copy of `spec` in which each custom part or script that lacks code has `folder`'s.

        The folder is packed without what git ignores, and sent unless you have sent it before.
        `start` is as for `with_inputs`, which comes after this.
        """
        from trainport.client import bundles, inputs  # Here, as few calls need their imports.

        parts, source = bundles.parts_without_code(spec), Path(folder).expanduser()
        sent_apart = inputs.within(source, inputs.local_inputs(spec, Path(start)))
        with tempfile.TemporaryDirectory() as scratch:
            packed = Path(scratch) / "bundle.zip"
            bundles.pack(source, packed, sent_apart)
            same = self._pages("/v1/files", Page[File], "id", sha256=sha256_of(packed), limit=1)
            name = _name_for(source.resolve()) + ".zip"
            file = next(same, None) or self.upload_file(packed, name=name, on_progress=on_progress)
        return {**spec, **{key: part | {"bundle": file.id} for key, part in parts.items()}}

    def with_inputs(
        self,
        spec: Mapping[str, Any],
        start: StrPath = ".",
        *,
        on_progress: OnProgress | None = None,
    ) -> dict[str, Any]:
        """A copy of `spec` in which each local path of `script.inputs` is the id of an upload.

        A path is local if it is a `Path`, or begins with `./`, `../`, `~/` or `/`. A relative one
        is taken from `start`. What you have sent before is not sent again.
        """
        from trainport.client import inputs

        ids = {}
        for place, path in inputs.local_inputs(spec, Path(start)).items():
            with tempfile.TemporaryDirectory() as scratch:
                file, name = path, _name_for(path)
                if path.is_dir():
                    file, name = Path(scratch) / "input.zip", _name_for(path.resolve()) + ".zip"
                    inputs.pack(path, file)
                same = self._pages("/v1/files", Page[File], "id", sha256=sha256_of(file))
                # The name decides whether it is unpacked, and what it is called in a folder.
                found = next((each for each in same if each.name == name), None)
                ids[place] = (
                    found or self.upload_file(file, name=name, on_progress=on_progress)
                ).id
        if not ids:
            return dict(spec)
        script = spec["script"]
        return {**spec, "script": {**script, "inputs": {**script["inputs"], **ids}}}

    def _send(
        self, kind: str, model: type[Model], form: Form, key: str | None, **params: Any
    ) -> Model:
        path, key = f"/v1/{kind}s", key or uuid.uuid4().hex
        if form.size > BLOCK_BYTES:  # To learn of a wrong API key before it is all sent.
            self._call("GET", path, Page[Any], params={"limit": 1})
        options = {"params": params, "held_seconds": form.size / STORED_BYTES_PER_SECOND}
        return persist(
            lambda: self._connection.read(
                "POST", path, model, **with_key(form.request(), key), **options
            ),
            self._retry_seconds,
        )

    def _name_dataset(self, fields: dict[str, Any], key: str | None) -> Dataset:
        options = {"params": {"wait": 0}, "held_seconds": LISTING_SECONDS}
        request = with_key(with_body(given(fields)), key) | options
        return self._once_read(self._call("POST", "/v1/datasets", Dataset, **request))

    def _once_read(self, dataset: Dataset) -> Dataset:
        path = path_of("dataset", dataset.id)
        if dataset.status == "processing":
            dataset = self._wait(path, Dataset, None)
        if error := dataset.error:
            with suppress(TrainportError):  # As with a refusal that comes at once, nothing is kept.
                self._delete(path)
            if error.code != "invalid_data":
                raise TrainportError(error.code, error.message)
            field = dataset.field_at_fault
            fault = FieldError(field=field, message=error.message)
            raise TrainportError("invalid_request", f"{field}: {error.message}", [fault], 422)
        return dataset


def _name_for(path: Path) -> str:
    return "".join(filter(str.isprintable, path.name[-190:]))
