"""Fetches a dataset from a bucket or from the Hugging Face Hub, where the operator allows it."""

import asyncio
import tarfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from trainport.extras import how_to_get, is_installed
from trainport.refusal import Refusal
from trainport.settings import LOCAL, ServiceSettings
from trainport.sources import Source, is_plain, prefixes_in
from trainport_service.errors import Rejection, quoted
from trainport_service.ingest.limits import MAX_BYTES, MAX_MEMBERS, SECONDS_FOR_A_FILE
from trainport_service.storage import BLOCK_BYTES
from trainport_service.storage.bucket import new_client

_SILENCE_SECONDS = 30
_FILES_AT_ONCE = 8
_EXTRAS = {"s3": "s3", "hf": "huggingface"}


def permitted(settings: ServiceSettings, url: str) -> Source:
    """Nothing is sent anywhere before this has passed."""
    try:
        source = Source.parse(url)
    except ValueError as error:
        raise Refusal("url", f"{error}.") from None
    prefixes = prefixes_in(settings.allow_source)
    if not any(Source.parse(prefix).holds(source) for prefix in prefixes):
        allowed = f"only from {', '.join(prefixes)}" if prefixes else "from nowhere"
        detail = (
            f"This service imports {allowed}. Upload the file, or ask the operator to name its "
            "prefix with --allow-source."
        )
        raise Rejection(403, "source_not_allowed", detail)
    if settings.storage != LOCAL:
        own = Source("s3", tuple(settings.storage.removeprefix("s3://").split("/")))
        if own.holds(source) or source.holds(own):
            detail = "The service keeps its own files there. Name a place outside its --storage."
            raise Rejection(403, "source_not_allowed", detail)
    if len(source.parts) < (2 if source.scheme == "hf" else 1) + (not source.is_folder):
        raise Refusal("url", "Name a file, or a folder with a slash at its end.")
    if not is_installed(extra := _EXTRAS[source.scheme]):
        raise Refusal("url", f"Importing it needs {how_to_get(extra, where='the service')}.")
    return source


async def fetch(source: Source, path: Path) -> None:
    """A folder becomes a tar, as it does when a client uploads one."""
    fetching = _Fetching(source)
    try:
        await asyncio.to_thread(fetching.write, path)
    finally:
        fetching.is_unwanted.set()


class _Remote(Protocol):
    """Paths begin below the bucket or the repository."""

    def files(self, folder: str) -> Iterator[tuple[str, int]]: ...

    def blocks(self, path: str) -> Iterator[bytes]: ...


class _Fetching:
    def __init__(self, source: Source) -> None:
        self.is_unwanted = threading.Event()
        self._source = source
        self._path = "/".join(source.parts[2 if source.scheme == "hf" else 1 :])
        self._deadline = time.monotonic() + SECONDS_FOR_A_FILE

    def write(self, path: Path) -> None:
        remote = _Hub(self._source) if self._source.scheme == "hf" else _Bucket(self._source)
        with path.open("wb") as file:
            if self._source.is_folder:
                self._write_folder(remote, file)
            else:
                file.writelines(self._within(remote.blocks(self._path), MAX_BYTES))

    def _write_folder(self, remote: _Remote, file: BinaryIO) -> None:
        folder = f"{self._path}/" if self._path else ""
        listed = list(islice(remote.files(folder), MAX_MEMBERS + 1))
        _check_size(sum(size for _, size in listed))
        if len(listed) > MAX_MEMBERS:
            raise Refusal("url", f"It holds more than {MAX_MEMBERS:,} files. Name a part of it.")
        files = [
            (name, size)
            for name, size in listed
            if name.startswith(folder) and all(map(is_plain, name.split("/")))
        ]
        if not files:
            raise Refusal("url", "There is no file in that folder. Check its spelling.")

        def begin(entry: tuple[str, int]) -> Iterable[bytes]:
            """Small files are read side by side, since each waits longer than it takes."""
            blocks = self._within(remote.blocks(entry[0]), entry[1])
            return list(blocks) if entry[1] <= BLOCK_BYTES else blocks

        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for start in range(0, len(files), 4 * _FILES_AT_ONCE):
                some = files[start : start + 4 * _FILES_AT_ONCE]
                for (name, size), blocks in zip(some, pool.map(begin, some), strict=True):
                    _write_member(file, name.removeprefix(folder), size, blocks)
        file.write(bytes(2 * tarfile.BLOCKSIZE))

    def _within(self, blocks: Iterator[bytes], most_bytes: int) -> Iterator[bytes]:
        size = 0
        for block in blocks:
            _check_size(size := size + len(block))
            if size > most_bytes:
                raise _changed()
            if self.is_unwanted.is_set() or time.monotonic() > self._deadline:
                hours = SECONDS_FOR_A_FILE / 3600
                raise Refusal(
                    "url", f"It had not arrived after {hours:g} hours. Name a part of it."
                )
            yield block


class _Bucket:
    def __init__(self, source: Source) -> None:
        self._name = source.parts[0]
        with self._explained():
            self._s3 = new_client()

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._explained():
            paginator = self._s3.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._name, Prefix=folder):
                yield from ((each["Key"], each["Size"]) for each in page.get("Contents", []))

    def blocks(self, path: str) -> Iterator[bytes]:
        with self._explained():
            found = self._s3.get_object(Bucket=self._name, Key=path)
            try:
                _check_size(found.get("ContentLength", 0))
                yield from found["Body"].iter_chunks(BLOCK_BYTES)
            finally:
                found["Body"].close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        advice = "Check the URL, and the service's AWS_* variables."
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("404", "NoSuchKey"):
                raise _not_there() from None
            raise Refusal("url", f"The bucket answered {quoted(str(code))}. {advice}") from None
        except BotoCoreError as error:
            # Its own words would show the endpoint to every user.
            cause = type(error).__name__
            raise Refusal("url", f"The bucket could not be read ({cause}). {advice}") from None


class _Hub:
    def __init__(self, source: Source) -> None:
        import huggingface_hub

        self._hub: Any = huggingface_hub
        self._repo, self._revision = "/".join(source.parts[:2]), source.revision
        huggingface_hub.get_session().timeout = _SILENCE_SECONDS

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._explained():
            for entry in self._hub.list_repo_tree(
                self._repo,
                folder.removesuffix("/") or None,
                recursive=True,
                revision=self._revision,
                repo_type="dataset",
            ):
                if isinstance(entry, self._hub.RepoFile):
                    yield entry.path, entry.size

    def blocks(self, path: str) -> Iterator[bytes]:
        with self._explained():
            url = self._hub.hf_hub_url(
                self._repo, path, repo_type="dataset", revision=self._revision
            )
            # Not `hf_hub_download`, which could neither be stopped nor held to a size.
            headers = self._hub.utils.build_hf_headers() | {"Accept-Encoding": "identity"}
            session = self._hub.get_session()
            with session.stream("GET", url, headers=headers, follow_redirects=True) as reply:
                reply.raise_for_status()
                _check_size(int(reply.headers.get("content-length", 0)))
                yield from reply.iter_bytes()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # The library's versions differ in their HTTP client.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == 404:
                raise _not_there() from None
            raise Refusal(
                "url",
                f"The Hub could not be read ({status or type(error).__name__}). Check the URL; for "
                "a private or gated repository, the service needs HF_TOKEN.",
            ) from None


def _write_member(file: BinaryIO, name: str, size: int, blocks: Iterable[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    file.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    if sum(map(file.write, blocks)) != size:
        raise _changed()
    file.write(bytes(-size % tarfile.BLOCKSIZE))


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise Refusal("url", f"It is larger than {MAX_BYTES // 2**30} GiB. Name a part of it.")


def _changed() -> Refusal:
    return Refusal("url", "A file changed while it was fetched. Try again.")


def _not_there() -> Refusal:
    return Refusal("url", "There is no such file. Check its spelling; a folder ends with a slash.")
