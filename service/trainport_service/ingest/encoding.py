"""Finding the encoding of a text file, or of the names in an archive."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, Source, shown

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It begins as UTF-16's does, so it comes first.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Where each double-byte encoding keeps its punctuation and everyday characters.
_EVERYDAY_CODES = {
    "cp949": rb"[\xa1-\xa4\xb0-\xc8][\xa1-\xfe]",
    "gb18030": rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]",
    "cp932": rb"[\x81-\x83\x88-\x98].",
    "cp950": rb"[\xa1-\xc6].",
}
_ALPHABETS = ["cp1252", "cp1250", "cp1254", "cp1251", "cp1253", "cp1255", "cp1256", "cp874"]
# What Western text has outside ASCII: punctuation, signs and accented letters.
_WESTERN = re.compile(r"[\x00-\x7f€‘’“”„–—…•™œŒšŠ\xa0-£§©«®°±²µ·º»ª¼½¿À-ÏÑ-ÜÝß-ïñ-ü]*")  # noqa: RUF001
_FOREIGN_CELL = re.compile(rb'(?<![^,;\t\r\n"])[^,;\t\r\n"\x80-\xff]*+[\x80-\xff][^,;\t\r\n"]*+')
_SAMPLE_CELLS = 2000
_CHUNK_BYTES = 2**20


def declared_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark states, or that UTF-16's many zeros betray."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def open_text(source: Source, intake: Intake) -> TextIO:
    """The file as text that is known to decode to its end, with every line end a `\\n`."""
    stated = intake.options.encoding or declared_encoding(source.head)
    encoding = stated or "utf-8"
    line = _first_undecodable_line(source.path, encoding)
    if line and not stated and (cells := _cells_unless_utf8(source.path)):
        encoding = guess_encoding(cells)
        line = _first_undecodable_line(source.path, encoding)
        intake.warn(
            "encoding_guessed",
            f"The text is not UTF-8 and was read as {encoding}, which gives "
            f"{shown(cells[0].decode(encoding, 'replace'))}. If that is wrong, set `encoding`.",
        )
    if line:
        raise Refusal(
            "encoding",
            f"Line {line:,} is not valid {encoding}. Mend that line, save the file as UTF-8, or "
            "set `encoding` to the one that it has, such as cp1252 or gbk.",
        )
    return source.path.open(encoding=encoding)


def guess_encoding(texts: list[bytes]) -> str:
    """The likeliest legacy encoding. Statistics alone fail on the few words that a table has."""
    sample = b"\n".join(texts[:_SAMPLE_CELLS])
    high_bytes = len(re.findall(rb"[\x80-\xff]", sample))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{2,}", sample)))
    among_ascii = in_runs < high_bytes * 0.6
    if among_ascii and _WESTERN.fullmatch(sample.decode("cp1252", "replace")):
        return "cp1252"
    for encoding in _EVERYDAY_CODES:
        if _reads_as_everyday_text(sample, encoding):
            return encoding
    candidates = _ALPHABETS[:3] if among_ascii else [*_ALPHABETS, *_EVERYDAY_CODES]
    best = from_bytes(sample, cp_isolation=candidates, threshold=1.0).best()
    return best.encoding if best else "cp1252"


def _reads_as_everyday_text(sample: bytes, encoding: str) -> bool:
    try:
        text = sample.decode(encoding)
    except UnicodeDecodeError:
        return False
    foreign = [character for character in text if not character.isascii()]
    # A few Chinese words are valid Korean too. Korean has spaces, or more variety.
    if encoding == "cp949" and len(set(foreign)) < 12 and not re.search("[가-힣] [가-힣]", text):
        return False
    everyday = re.compile(_EVERYDAY_CODES[encoding], re.DOTALL)
    common = sum(bool(everyday.fullmatch(each.encode(encoding))) for each in foreign)
    return common >= 0.9 * len(foreign)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk + file.readline(_CHUNK_BYTES)


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:
        return line
    return None


def _cells_unless_utf8(path: Path) -> list[bytes]:
    """Cells that are not ASCII. None if most are UTF-8: that file is damaged, not foreign."""
    cells: dict[bytes, None] = {}
    for chunk in _chunks(path):
        if not chunk.isascii():
            cells |= dict.fromkeys(_FOREIGN_CELL.findall(chunk))
        if len(cells) >= _SAMPLE_CELLS:
            break
    valid = sum(map(is_utf8, cells))
    return [] if valid * 2 > len(cells) else list(cells)


def is_utf8(text: bytes) -> bool:
    return text.decode("utf-8", "ignore").encode() == text
