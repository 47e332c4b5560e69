"""Streams a worker's JSON Lines to the caller, as JSON or CSV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from pydantic_core import from_json, to_json

from trainport.data_resources import PredictOptions
from trainport.metadata import ModelMetadata
from trainport.refusal import Refusal
from trainport_service.errors import quoted
from trainport_service.web.csv_text import csv_text

_BLOCK_BYTES = 2**16

Row = dict[str, Any]


def check_options(options: PredictOptions, metadata: ModelMetadata) -> None:
    if metadata.inputs.kind != "chat" and (given := options.generation().model_fields_set):
        raise Refusal(min(given), "Only a language model takes this option. Remove it.")
    taken = {"prediction", "probabilities"}
    if options.format == "csv":
        taken = {"prediction", *_probability_columns(metadata).values()}
    for name in options.keep:
        if name in taken or name in _reason_column(metadata):
            raise Refusal("keep", f"The reply has its own {quoted(name)}. Rename that column.")


@dataclass(frozen=True)
class Reply:
    metadata: ModelMetadata
    keep: Sequence[str]
    sent: Sequence[Row] | None = None
    """For JSON inputs, each row's kept values as they were sent: 7 stays a number."""
    version: int | None = None
    """Of an endpoint."""

    def as_json(self, result: IO[bytes]) -> Iterator[bytes]:
        yield b'{"data":['
        for index, rows in enumerate(self._blocks(result)):
            yield b"," * (index > 0) + to_json(rows, inf_nan_mode="null")[1:-1]
        version = f',"version":{self.version}' if self.version else ""
        yield f'],"has_more":false{version}}}'.encode()

    def as_csv(self, result: IO[bytes]) -> Iterator[str]:
        has_files = self.metadata.inputs.kind == "images" and self.sent is None
        names = [*["file"] * has_files, *dict.fromkeys(self.keep), "prediction"]
        names += _reason_column(self.metadata)
        classes = _probability_columns(self.metadata)
        yield csv_text([[*names, *classes.values()]])
        for rows in self._blocks(result):
            yield csv_text(
                [
                    *map(_cell, map(row.get, names)),
                    *(row["probabilities"][label] for label in classes),
                ]
                for row in rows
            )

    def _blocks(self, result: IO[bytes]) -> Iterator[list[Row]]:
        sent = iter(self.sent or ())
        with result:
            while lines := result.readlines(_BLOCK_BYTES):
                rows = []
                for row in map(from_json, lines):
                    if self.sent is not None:
                        row.pop("file", None)
                    rows.append(row.pop("kept", {}) | next(sent, {}) | row)
                yield rows


def _cell(value: Any) -> Any:
    return to_json(value, inf_nan_mode="null").decode() if isinstance(value, list | dict) else value


def _reason_column(metadata: ModelMetadata) -> list[str]:
    return ["finish_reason"] * (metadata.inputs.kind == "chat")


def _probability_columns(metadata: ModelMetadata) -> dict[str, str]:
    classes = None if metadata.raw_outputs else metadata.classes
    return {str(label): f"probability_{label}" for label in classes or ()}
