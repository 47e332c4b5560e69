"""A server on loopback that takes webhooks."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Receiver(ThreadingHTTPServer):
    def __init__(self, status=204, headers=None, hangs=False, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.status, self.headers, self.hangs = status, headers or {}, hangs
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        receiver.calls.append(SimpleNamespace(path=self.path, headers=headers, body=body))
        if receiver.hangs:
            receiver.closing.wait()
            return
        self.send_response(receiver.status)
        for name, value in receiver.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if "Content-Length" in receiver.headers:  # It promises a body that never comes.
            receiver.closing.wait()

    def log_message(self, *_):
        pass
