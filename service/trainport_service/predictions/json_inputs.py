"""Gives JSON inputs the form of a file, so that they take the same way in as any other."""

import base64
import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainport.data_resources import MAX_PROMPTS
from trainport.language import ChatInputs
from trainport.metadata import (
    ArrayInputs,
    CustomInputs,
    ImageInputs,
    ModelMetadata,
    NgramInputs,
    TokenInputs,
)
from trainport.refusal import Refusal
from trainport_service.errors import quoted
from trainport_service.ingest.language.messages import BadCellError, read_chat, read_tools
from trainport_service.ingest.members import starts_as_image

if TYPE_CHECKING:
    import numpy as np


def write_inputs(inputs: list[Any], metadata: ModelMetadata, path: Path) -> None:
    match metadata.inputs:
        case ArrayInputs(shape=shape):
            import numpy as np  # Here, as it would slow every start of the service.

            with path.open("wb") as file:
                np.savez(file, x=as_array(inputs, shape))
        case CustomInputs():  # Only the model can tell what fits it.
            path.write_text(json.dumps(inputs))
        case ImageInputs():
            with tarfile.open(path, "w") as archive:
                for index, content in enumerate(as_images(inputs)):
                    member = tarfile.TarInfo(f"inputs.{index}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        case _:
            with path.open("w") as text:
                text.writelines(as_lines(inputs, metadata))


def as_lines(inputs: list[Any], metadata: ModelMetadata) -> Iterator[str]:
    """For a model that reads a table."""
    match metadata.inputs:
        case ChatInputs(column=column):
            rows = _prompt_rows(inputs, column)
        case NgramInputs(column=column) | TokenInputs(column=column):
            named = [{column: row} if isinstance(row, str | None) else row for row in inputs]
            rows = _cells(named, metadata)
        case _:
            rows = _cells(inputs, metadata)
    return (json.dumps(row) + "\n" for row in rows)


def _cells(rows: list[Any], metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
    example = json.dumps(dict.fromkeys(list(metadata.columns)[:5], "..."), ensure_ascii=False)
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise Refusal(f"inputs.{index}", f"Give an object by column, such as {example}.")
        for name, value in row.items():
            if name in metadata.columns and isinstance(value, list | dict):
                raise Refusal(f"inputs.{index}", f"Give one value for {quoted(name)}.")
        yield {name: value for name, value in row.items() if not isinstance(value, list)}
    if not any(rows):
        raise Refusal("inputs", f"No row has a column. Give objects such as {example}.")


def _prompt_rows(prompts: list[Any], column: str) -> Iterator[dict[str, Any]]:
    if len(prompts) > MAX_PROMPTS:
        raise Refusal("inputs", f"There are more than {MAX_PROMPTS:,}. Send them in parts.")
    for index, prompt in enumerate(prompts):
        try:
            yield _prompt_row(prompt, column)
        except BadCellError as error:
            raise Refusal(f"inputs.{index}", f"This {error}.") from None


def _prompt_row(prompt: Any, column: str) -> dict[str, Any]:
    """All rows get the same keys, as a file's have."""
    row = dict(prompt) if isinstance(prompt, dict) else {column: prompt}
    keys = {key.lower(): key for key, value in row.items() if value}
    names = ("messages", "conversations", column.lower(), "prompt")
    given = next((row.pop(keys[name]) for name in names if name in keys), None)
    if tools := "tools" in keys and row.pop(keys["tools"]):
        row["tools"] = tools if isinstance(tools, str) else read_tools(tools)
    if isinstance(given, list | dict):
        return row | {"messages": read_chat(given)[0]}
    if not isinstance(given, str):
        other = f", or with {quoted(column)}" * (column != "messages")
        raise BadCellError(f"has no prompt. Give a string, or an object with `messages`{other}")
    return row | {column: [{"role": "user", "content": given}] if column == "messages" else given}


def as_array(rows: list[Any], shape: list[int]) -> "np.ndarray":
    import numpy as np

    arrays = []
    for index, row in enumerate(rows):
        try:
            array = np.atleast_1d(row)
        except ValueError:
            found = "lists of different lengths"
        else:
            is_numbers = array.dtype.kind in "biuf"
            if is_numbers and list(array.shape) == shape:
                arrays.append(array)
                continue
            found = f"the shape {list(array.shape)}" if is_numbers else "other values than numbers"
        raise Refusal(
            f"inputs.{index}",
            f"This has {found}. Give a list of rows, each of them numbers in the shape {shape}.",
        )
    return np.stack(arrays)


def as_images(images: list[Any]) -> Iterator[bytes]:
    for index, text in enumerate(images):
        content = _decoded(text) if isinstance(text, str) else b""
        if not starts_as_image(content):
            raise Refusal(
                f"inputs.{index}",
                "This is not an image. Give the bytes of a file such as a JPEG or PNG, in base64 "
                "or as a data URL.",
            )
        yield content


def _decoded(text: str) -> bytes:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.urlsafe_b64decode(encoded + "==")  # It takes the usual alphabet too.
    except ValueError:
        return b""
