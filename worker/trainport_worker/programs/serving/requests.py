"""A request while it is served: its rows, and the way back for its answers."""

import ctypes
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainport.link import JSON_ROWS_FILE, MAX_REPLY_BYTES, Ended, Output
from trainport.manifest import INDEX_FILE
from trainport_worker.data.tables import read_columns
from trainport_worker.programs.failures import explain
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.serving import LocalPredict

_ROWS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = MAX_REPLY_BYTES // 8  # JSON may spell one with six bytes.
# Not `os.memfd_create`, which conda's builds of Python lack.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
_MFD_CLOEXEC = 1


class Request(ExitStack):
    def __init__(self, exchange: int, channel: Channel, scratch_dir: Path) -> None:
        super().__init__()
        self.id = exchange
        self.channel = channel
        self.scratch_dir = scratch_dir
        self.is_abandoned = False
        """Set from another thread, once nobody awaits the answer."""
        self.has_ended = False

    def send_lines(self, lines: Iterable[dict[str, Any]]) -> None:
        text = "".join(
            json.dumps(line, ensure_ascii=False, default=datetime.isoformat) + "\n"
            for line in lines
        )
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            self.channel.send(Output(id=self.id, text=text[start : start + _CHARACTERS_AT_ONCE]))

    def end(self, last_words: Ended | None = None) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.close()
            self.channel.send(last_words or Ended(id=self.id))

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A user's code may even call `exit`.
            cause = explain(error, 0, self.scratch_dir, training=False).exit.error
            self.end(Ended(id=self.id, error=cause))
            if cause and "CUDA error" in cause.message:  # Every later kernel would fail too.
                os._exit(1)


class Rows:
    """Writes predictions as JSON Lines, with the files and cells that they belong to."""

    def __init__(self, order: LocalPredict, request: Request) -> None:
        self._request = request
        files = order.paths | {name: self._in_memory(data) for name, data in order.contents.items()}
        self.json_rows = files.get(JSON_ROWS_FILE)
        self.stored = rows = (
            LocalDataset(manifest=order.manifest, files=files) if order.manifest else None
        )
        self._extras: dict[str, Iterator[Any]] = {}
        if rows and rows.manifest.images:
            paths = pq.read_table(rows.files[INDEX_FILE], columns=["path"])
            self._extras["file"] = (row["path"] for row in _rows_of(paths))
        if rows and order.keep:
            self._extras["kept"] = _rows_of(read_columns(rows, order.keep))

    def answer(self, predictions: Iterable[dict[str, Any]]) -> None:
        """For the next rows."""
        self._request.send_lines(
            each | {name: next(values) for name, values in self._extras.items()}
            for each in predictions
        )

    def _in_memory(self, content: bytes) -> Path:
        """With a path, so that a few rows are read by the very code that reads many."""
        if (descriptor := _memfd_create(b"rows", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        file = self._request.enter_context(os.fdopen(descriptor, "wb"))
        file.write(content)
        file.flush()
        return Path(f"/proc/self/fd/{file.fileno()}")


def _rows_of(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
