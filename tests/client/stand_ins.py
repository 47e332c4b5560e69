"""Things on loopback that stand between a client and the service, or in its place."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Exchange(BaseHTTPRequestHandler):
    """One request. Its body, if any, is in `body`."""

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        self.server.answer(self)

    def do_POST(self):
        self.do_GET()

    def do_DELETE(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def reply(self, status, content, *, cut_at=None):
        """With `cut_at`, the connection breaks after that many bytes of the content."""
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:cut_at])

    def ask(self, url):
        """The status and the whole content that the service at `url` gives for this request."""
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        reply = httpx.request(
            self.command, url + self.path, headers=headers, content=self.body, trust_env=False
        )
        return reply.status_code, reply.content


@contextmanager
def serving(answer):
    """A server that calls `answer(exchange)`. If that does not reply, the connection just ends."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.answer, server.requests = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
