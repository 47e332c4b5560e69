"""Reading server-sent events."""

from collections.abc import Iterable, Iterator


def read_messages(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The `data` of each whole message. One that the stream ends in the middle of is dropped.

    This splits bytes: httpx's `iter_lines` also breaks at U+2028, which JSON strings may hold.
    """
    unfinished = b""
    data: list[bytes] = []
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in (line.removesuffix(b"\r") for line in lines):
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").removeprefix(b" "))
            elif not line and data:
                yield b"\n".join(data)
                data = []
