"""Turns a rank's raw output into whole lines of text, within a cap."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from trainport.protocol import MAX_LOG_BYTES_PER_RANK

_READ_BYTES = 2**16
_TAIL_CHUNKS = 64
_TAIL_CHARACTERS = 2**16


async def capped_text(
    output: asyncio.StreamReader, limit_bytes: int = MAX_LOG_BYTES_PER_RANK
) -> AsyncIterator[str]:
    """Past the cap only the very end is kept, since that is where a crash explains itself."""
    room = limit_bytes - 4 * _TAIL_CHARACTERS
    tail: deque[str] = deque(maxlen=_TAIL_CHUNKS)
    async for text in _whole_lines(output):
        room -= len(text.encode())
        if room >= 0:
            yield text
            continue
        if not tail:
            yield f"[The log has reached {limit_bytes:,} bytes. Only its end will follow.]\n"
        tail.append(text)
    if tail:
        yield "".join(tail)[-_TAIL_CHARACTERS:]


async def _whole_lines(output: asyncio.StreamReader) -> AsyncIterator[str]:
    unfinished = b""
    while chunk := await output.read(_READ_BYTES):
        lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
        if newline:
            yield _clean(lines)
        if len(unfinished) > _READ_BYTES:
            yield _clean(unfinished)
            unfinished = b""
    if unfinished:
        yield _clean(unfinished)


def _clean(lines: bytes) -> str:
    text = lines.decode(errors="replace").replace("\0", "\ufffd")
    # A progress bar redraws its line after a carriage return. Keep what was drawn last.
    return "".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in text.split("\n"))
