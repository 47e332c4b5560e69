"""Reading streamed replies: lines of text and server-sent events."""

from collections.abc import Iterable, Iterator


def read_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each whole line, without its newline. One that the stream ends in the middle of is dropped.

    httpx's `iter_lines` would pass that one on, and also breaks at U+2028, which JSON may hold.
    """
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines


def read_messages(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The `data` of each whole server-sent event."""
    data: list[bytes] = []
    for line in (line.removesuffix(b"\r") for line in read_lines(chunks)):
        if line.startswith(b"data:"):
            data.append(line.removeprefix(b"data:").removeprefix(b" "))
        elif not line and data:
            yield b"\n".join(data)
            data = []
