"""A TCP proxy on loopback that can cut connections and lose replies."""

import socket
import threading
from contextlib import suppress


class FlakyProxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = set()
        self._lock = threading.Lock()
        self._replies_to_lose = 0
        self.replies_lost = 0
        self.bytes_passed = 0
        self.watch = lambda chunk: chunk
        """Sees every chunk, either way, and may change it."""
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def cut(self):
        """Close every connection, whatever it is in the middle of."""
        for open_socket in self._sockets.copy():
            _close(open_socket)

    def lose_replies(self, count):
        """The next requests take effect, and their callers never learn of it."""
        with self._lock:
            self._replies_to_lose += count

    def _accept(self):
        with suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                try:
                    service = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    caller.close()
                    continue
                self._sockets |= {caller, service}
                for ends in ((caller, service, False), (service, caller, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        with suppress(OSError):  # The other pump may have closed both ends already.
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (chunk := source.recv(2**16)) and not (is_reply and self._loses_this_one()):
                self.bytes_passed += len(chunk)
                sink.sendall(self.watch(chunk))
        for end in (source, sink):
            _close(end)
            self._sockets.discard(end)

    def _loses_this_one(self):
        with self._lock:
            if not self._replies_to_lose:
                return False
            self._replies_to_lose -= 1
            self.replies_lost += 1
            return True


def _close(open_socket):
    with suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)
    open_socket.close()
