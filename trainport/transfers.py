"""How a worker sends a file of more than one piece, so that a broken connection costs only that.

    PUT {work}/uploads/{key}          TransferRequest -> TransferPlan
    PUT each of the plan's `urls`     a piece -> 2xx
    PUT the file's own route          no body, ?upload={key}&sha256 -> 204

`{work}` is the path of an assignment or a worker call, and `{key}` is the worker's own random name
for the transfer. After any failure it asks for the plan again, which renews the URLs.
"""

from typing import Annotated

from pydantic import Field

from trainport.resources import Resource

PIECE_BYTES = 16 * 2**20
MAX_PIECES = 10_000  # S3's limit. A file that would have more gets larger ones.
MAX_FILE_BYTES = 2**40


class TransferRequest(Resource):
    """Begins a transfer, or asks how to go on with it."""

    size_bytes: Annotated[int, Field(ge=1, le=MAX_FILE_BYTES)]
    """The whole file's size."""
    first: Annotated[int, Field(ge=0, lt=MAX_PIECES)] = 0
    """The first piece, counted from 0, whose URL is wanted."""


class TransferPlan(Resource):
    """Where the next pieces of a file go."""

    id: str
    """If it differs from the last plan's, the pieces sent so far are lost. Begin again."""
    piece_bytes: int
    """The size of every piece but the last."""
    direct: bool
    """The URLs are a bucket's. They are signed and take no key, but a `Content-MD5`, and pieces may
    be sent side by side. Otherwise they are paths on the service, which takes pieces in order."""
    urls: list[str]
    """For some pieces from `first` on."""
