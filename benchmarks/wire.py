"""HTTP on bare sockets. A real client costs more than the server that it is to load."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import CannotRun


def request(method: str, path: str, body: Any = None) -> bytes:
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    if content:
        head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
    return f"{head}\r\n".encode() + content


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def call(self, message: bytes) -> bytes:
        """The body of the reply, which must be a success."""
        self._writer.write(message)
        head = await self._reader.readuntil(b"\r\n\r\n")
        length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
        body = await self._reader.readexactly(int(length or 0))
        if not head.startswith(b"HTTP/1.1 2"):
            raise CannotRun(f"{message.splitlines()[0].decode()} got {(head + body).decode()}")
        return body

    async def chunks(self, message: bytes) -> AsyncIterator[bytes]:
        """The parts of a streamed reply, as they come."""
        await self.call(message)
        while size := int(await self._reader.readline(), 16):
            yield (await self._reader.readexactly(size + 2))[:-2]


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        yield Connection(reader, writer)
    finally:
        writer.close()


async def flood(url: str, messages: Iterator[bytes], connections: int) -> float:
    """Send them all, each as soon as a connection is free. Returns the seconds that it took."""

    async def keep_calling() -> None:
        async with connect(url) as connection:
            for message in messages:
                await connection.call(message)

    began = time.perf_counter()
    await asyncio.gather(*(keep_calling() for _ in range(connections)))
    return time.perf_counter() - began
