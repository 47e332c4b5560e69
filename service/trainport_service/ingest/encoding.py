"""Turns a file's bytes into text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import chardet

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, Source, shown

_SAMPLE_BYTES = 32 * 2**20


def detect_encoding(data: bytes, era: chardet.EncodingEra = chardet.EncodingEra.MODERN_WEB) -> str:
    found = chardet.detect(
        data, encoding_era=era, max_bytes=_SAMPLE_BYTES, prefer_superset=False, compat_names=False
    )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


@contextmanager
def open_text(source: Source, intake: Intake) -> Iterator[TextIO]:
    """The file as text, with every line end a `\\n`."""
    with source.path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES + 1)
    encoding = intake.options.encoding or detect_encoding(sample)
    if not (intake.options.encoding or encoding.startswith("utf")):
        example = re.search(r"[^\0-\x7f].{0,20}", sample.decode(encoding, "replace"))
        intake.warn(
            "encoding_guessed",
            f"The text is not UTF-8 and was read as {encoding}, which gives "
            f"{shown(example[0] if example else '')}. If that is wrong, set `encoding`.",
        )
    try:
        with source.path.open(encoding=encoding) as text:
            yield text
    except UnicodeError:
        raise Refusal(
            "encoding",
            f"Line {_first_bad_line(source.path, encoding):,} is not valid {encoding}. Fix that "
            "line, save the file as UTF-8, or set `encoding` to the one that it has, such as "
            "cp1252 or gbk.",
        ) from None


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as text:
        while (part := text.readline(2**20)) and "\ufffd" not in part:
            line += part.endswith("\n")
    return line
