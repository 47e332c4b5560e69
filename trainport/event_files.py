"""The scalars in TensorBoard's event files. Its own types are imported only when they are used."""

import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainport.extras import install_command

INSTALL = install_command("tensorboard")
NAME_PART = "tfevents"
"""TensorBoard takes every file with this in its name for an event file."""

_LENGTH = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_LARGEST_READ = 2**16  # A larger record holds an image, a histogram or a graph.
_FLOAT_TYPES = (1, 2)


class Scalar(NamedTuple):
    tag: str
    step: int
    value: float
    seconds: float
    """Since 1970."""


def read(path: Path, offset: int = 0) -> Iterator[tuple[list[Scalar], int]]:
    """Each whole record's scalars, and the offset of the next. Raises `ValueError` for damage.

    TensorBoard's own reader cannot begin at an offset, and sums every image's bytes in Python.
    """
    from google.protobuf.message import DecodeError

    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while offset + _LENGTH.size <= size:
            file.seek(offset)
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size, b"\xff"))
            offset += _LENGTH.size + length + _CHECKSUM_BYTES
            if offset > size:
                return
            try:
                yield _scalars(file.read(length)) if length <= _LARGEST_READ else [], offset
            except DecodeError:
                raise ValueError("a record is not an event") from None


def write_start(file: BinaryIO) -> None:
    """It tells a TensorBoard that is running to forget what the folder's earlier files held."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    for what in ({"file_version": "brain.Event:2"}, {"session_log": {"status": SessionLog.START}}):
        RecordWriter(file).write(Event(wall_time=time.time(), **what).SerializeToString())


def write(file: BinaryIO, scalars: Iterable[Scalar]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    records = RecordWriter(file)
    for tag, step, value, seconds in scalars:
        event = Event(wall_time=seconds, step=step)
        event.summary.value.add(tag=tag, simple_value=value)
        records.write(event.SerializeToString())


def _scalars(record: bytes) -> list[Scalar]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    event, found = Event.FromString(record), []
    for value in event.summary.value:
        if value.HasField("simple_value"):
            number = value.simple_value
        elif value.tensor.dtype in _FLOAT_TYPES and not value.tensor.tensor_shape.dim:
            number = make_ndarray(value.tensor).item()
        else:
            continue
        found.append(Scalar(value.tag, event.step, number, event.wall_time))
    return found
