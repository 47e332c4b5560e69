"""One installation's files in an S3 bucket. Every call here waits for the network."""

import io
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from trainport.extras import how_to_get, is_installed
from trainport.transfers import PIECE_BYTES
from trainport_service.errors import CannotStart, Rejection

URL_SECONDS = 900
THREADS = 32
_REQUESTS_AT_ONCE = 4
_MARKER = "trainport"
_ADVICE = (
    "Check that the bucket exists, and check AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY."
)


class BucketAway(Rejection):
    def __init__(self, cause: str) -> None:
        detail = f"The service's bucket cannot be used now: {cause}. Try again later."
        super().__init__(503, "storage_unavailable", detail)
        self.cause = cause


class Bucket:
    """What is not there raises `FileNotFoundError`, and any other failure `BucketAway`."""

    def __init__(self, url: str, installation: str) -> None:
        if not is_installed("s3"):
            raise CannotStart(f"A bucket needs {how_to_get('s3', where='the service')}.")
        self.url = f"{url}/{installation}"
        self._name, _, folder = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{folder}/"
        self._is_closed = False
        try:
            with _translated():
                self._s3 = new_client()
                # Each has a permission of its own. Listing comes first, since some servers take a
                # write to a misspelt bucket as the wish to make it.
                self.is_used()
                self._unfinished()
                self._call("put_object", "probe", Body=b"")
                self._call("head_object", "probe")
                self._call("delete_object", "probe")
        except (BucketAway, ValueError, FileNotFoundError) as error:
            cause = error.cause if isinstance(error, BucketAway) else error
            raise CannotStart(f"{url} cannot be used: {cause}. {_ADVICE}") from None

    def mark(self) -> None:
        """So that even with no file, the place can be told from one that was never used."""
        self._call("put_object", _MARKER, Body=b"Trainport removes what it does not know here.\n")

    def is_used(self) -> bool:
        with _translated():
            found = self._s3.list_objects_v2(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
        return bool(found.get("Contents"))

    def unfinished_names(self) -> set[str]:
        return {name for name, _ in self._unfinished()}

    def whole_names(self) -> set[str]:
        found = self._list("list_objects_v2", "Contents", Prefix=self._prefix)
        return {each["Key"].removeprefix(self._prefix) for each in found} - {_MARKER}

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_Reader(self, name, self.size(name)))

    def size(self, name: str) -> int:
        return int(self._call("head_object", name)["ContentLength"])

    def body(self, name: str, start: int) -> Any:
        return self._call("get_object", name, Range=f"bytes={start}-")["Body"]

    def put(self, name: str, source: BinaryIO) -> None:
        from boto3.s3.transfer import TransferConfig

        def go_on(_: int) -> None:
            if self._is_closed:
                raise BucketAway("the service is stopping")

        config = TransferConfig(PIECE_BYTES, _REQUESTS_AT_ONCE, PIECE_BYTES)
        with _translated():
            key = self._prefix + name
            self._s3.upload_fileobj(source, self._name, key, Callback=go_on, Config=config)

    def put_small(self, name: str, content: bytes) -> None:
        """In one call, and without the threads that `put` starts."""
        self._call("put_object", name, Body=content)

    def read_small(self, name: str) -> bytes:
        with _translated():
            return bytes(self._call("get_object", name)["Body"].read())

    def delete(self, names: Collection[str]) -> None:
        """Also any unfinished uploads of these names, whose pieces would be billed for ever."""
        for name, upload_id in self._unfinished():
            if name in names:
                with suppress(FileNotFoundError):
                    self._call("abort_multipart_upload", name, UploadId=upload_id)
        # One by one: the call for many needs a checksum, on whose kind servers disagree.
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(lambda name: self._call("delete_object", name), names))

    def clear(self) -> None:
        self.delete(self.whole_names() | self.unfinished_names())
        self.delete([_MARKER])

    def close(self) -> None:
        self._is_closed = True

    def signed_url(self, name: str) -> str:
        return self._sign("get_object", name)

    def begin_pieces(self, name: str) -> str:
        return str(self._call("create_multipart_upload", name)["UploadId"])

    def piece_urls(self, name: str, upload_id: str, pieces: range) -> list[str]:
        return [
            self._sign("upload_part", name, UploadId=upload_id, PartNumber=n + 1) for n in pieces
        ]

    def join_pieces(self, name: str, upload_id: str, size_bytes: int) -> bool:
        """Whether the file is now there with that size. Safe to repeat."""
        with suppress(FileNotFoundError):
            found = self._list("list_parts", "Parts", Key=self._prefix + name, UploadId=upload_id)
            if sum(piece["Size"] for piece in found) == size_bytes:
                pieces = {"Parts": [{k: each[k] for k in ("PartNumber", "ETag")} for each in found]}
                self._call(
                    "complete_multipart_upload", name, UploadId=upload_id, MultipartUpload=pieces
                )
        with suppress(FileNotFoundError):
            return self.size(name) == size_bytes
        return False

    def _unfinished(self) -> list[tuple[str, str]]:
        found = self._list("list_multipart_uploads", "Uploads", Prefix=self._prefix)
        return [(each["Key"].removeprefix(self._prefix), each["UploadId"]) for each in found]

    def _call(self, operation: str, name: str, **params: Any) -> Any:
        if self._is_closed:
            raise BucketAway("the service is stopping")
        with _translated():
            return getattr(self._s3, operation)(
                Bucket=self._name, Key=self._prefix + name, **params
            )

    def _list(self, operation: str, field: str, **params: Any) -> list[dict[str, Any]]:
        with _translated():
            pages = self._s3.get_paginator(operation).paginate(Bucket=self._name, **params)
            return [item for page in pages for item in page.get(field, [])]

    def _sign(self, operation: str, name: str, **params: Any) -> str:
        params |= {"Bucket": self._name, "Key": self._prefix + name}
        with _translated():  # It may have to renew the credentials.
            return str(self._s3.generate_presigned_url(operation, params, URL_SECONDS))


class _Reader(io.RawIOBase):
    """Only reading waits for the bucket. A broken connection is taken up where it broke."""

    def __init__(self, bucket: Bucket, name: str, size_bytes: int) -> None:
        self._bucket, self._name, self._size_bytes = bucket, name, size_bytes
        self._position = 0
        self._body: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size_bytes)[whence]
        if position < 0:
            raise OSError("That is before the start of the file.")
        if position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size_bytes:
            return 0
        try:
            block = self._next(len(buffer))
        except BucketAway:
            self._hang_up()
            block = self._next(len(buffer))
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next(self, most: int) -> bytes:
        if self._body is None:
            self._body = self._bucket.body(self._name, self._position)
        with _translated():
            return bytes(self._body.read(most))

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


def new_client() -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        signature_version="s3v4",
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=THREADS * _REQUESTS_AT_ONCE,
        # Every server checks a signed body's SHA-256, and not all know AWS's newer checksums.
        s3={"payload_signing_enabled": True},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    # Of AWS's libraries, only this one would not look at AWS_REGION.
    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    client = session.client("s3", config=config)
    if not client.meta.endpoint_url.endswith(".amazonaws.com"):
        return client
    # Or signed URLs would name AWS's global host, which serves no new bucket and no newer region.
    config.s3["addressing_style"] = "virtual"
    return session.client("s3", config=config)


@contextmanager
def _translated() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        facts = error.response.get("Error", {})
        if facts.get("Code") in ("404", "NoSuchKey", "NoSuchUpload"):
            raise FileNotFoundError("it does not have what was stored") from None
        raise BucketAway(f"{facts.get('Message', '').rstrip('.')} ({facts.get('Code')})") from None
    except BotoCoreError as error:
        # Some name the URL, which is nothing for every user's eyes.
        raise BucketAway(str(error).partition(': "')[0].rstrip(".")) from None
