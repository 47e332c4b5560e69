"""The ways in which the service says no."""

import errno
import sqlite3
from collections.abc import Sequence

from sqlalchemy.exc import DBAPIError

from trainport.resources import FieldError

HOW_TO_FREE_SPACE = "Delete jobs, datasets or files, or free some space there."

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# SQLite says FULL only for ENOSPC. A quota or a limit on file size is a failed write.
_NO_ROOM_IN_SQLITE = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE}


class CannotStart(Exception):
    """The service cannot run as it is set up. The message is one line that names the fix."""


class Rejection(Exception):
    """A request that cannot be met. It reaches the caller as a `Problem`."""

    def __init__(
        self, status: int, code: str, detail: str, errors: Sequence[FieldError] = ()
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.errors = list(errors)


def quoted(text: str) -> str:
    """A caller's text, made short and printable enough for a message."""
    return repr(text if len(text) <= 80 else text[:80] + "...")


def no_such(kind: str, given: str) -> Rejection:
    detail = f"There is no {kind} {quoted(given)}. GET /v1/{kind}s lists the {kind}s."
    return Rejection(404, "not_found", detail)


def key_reused(earlier_id: str) -> Rejection:
    detail = f"This Idempotency-Key made {earlier_id} from another body. Use a new key."
    errors = [FieldError(field="Idempotency-Key", message=detail)]
    return Rejection(422, "idempotency_key_reused", detail, errors)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, DBAPIError):
        return getattr(error.orig, "sqlite_errorcode", None) in _NO_ROOM_IN_SQLITE
    return isinstance(error, OSError) and error.errno in _NO_ROOM
