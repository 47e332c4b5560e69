"""Turns a file's bytes into text."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import chardet

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, Source, shown

_SAMPLE_BYTES = 32 * 2**20
_NEAR_CHARACTERS = 2**18
_ACCENTED = re.compile(r"[^\0-\x7f]+[a-z]*")


def detect_encoding(data: bytes, era: chardet.EncodingEra = chardet.EncodingEra.MODERN_WEB) -> str:
    found = chardet.detect(
        data, encoding_era=era, max_bytes=_SAMPLE_BYTES, prefer_superset=False, compat_names=False
    )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


@contextmanager
def open_text(source: Source, intake: Intake) -> Iterator[TextIO]:
    """The file as text, with every line end a `\\n`."""
    encoding = intake.options.encoding or _guess(source, intake)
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


def _guess(source: Source, intake: Intake) -> str:
    with source.path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES + 1)
    if (encoding := detect_encoding(sample)).startswith("utf"):
        return encoding
    text, as_utf8 = sample.decode(encoding, "replace"), sample.decode("utf-8", "replace")
    if text == as_utf8 or _is_mostly_valid(as_utf8):
        return "utf-8"  # Reading it then refuses a damaged line, rather than garbling all others.
    line = as_utf8.count("\n", 0, max(0, as_utf8.find("\ufffd"))) + 1
    example = re.search(r"[^\0-\x7f].{0,20}", text)
    intake.warn(
        "encoding_guessed",
        f"The text is not UTF-8, from line {line:,} on, and all of it was read as {encoding}, "
        f"which gives {shown(example[0] if example else '')}. If that is wrong, set `encoding`.",
    )
    return encoding


def _is_mostly_valid(as_utf8: str) -> bool:
    """Around the first bad byte. Words in other encodings are valid UTF-8 only by chance."""
    start = max(0, as_utf8.find("\ufffd") - _NEAR_CHARACTERS)
    words = Counter(_ACCENTED.findall(as_utf8, start, start + 2 * _NEAR_CHARACTERS))
    bad = [count for word, count in words.items() if "\ufffd" in word]
    return len(words) > 2 * len(bad) or words.total() > 20 * sum(bad)


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as text:
        while (part := text.readline(2**20)) and "\ufffd" not in part:
            line += part.endswith("\n")
    return line
