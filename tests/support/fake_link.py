"""A scripted worker's link: a test says what each model answers."""

import json
import secrets
import threading
from contextlib import suppress
from queue import SimpleQueue

import httpx

from trainport.link import (
    ORDER,
    PING,
    Began,
    End,
    Ended,
    Heard,
    Keep,
    Load,
    Output,
    Predict,
    failed,
)


class FakeLink:
    """Every model loads at once, unless `loads` is false. Then `take` gives the `Load` too."""

    def __init__(self, worker, *, loads=True, always=None):
        self.id, self.worker, self.loads = secrets.token_hex(10), worker, loads
        self.always = always
        """An answer for every row, which spares the test from giving it."""
        self.models = {}
        """The `Load` of each that is warm, by its id."""
        self.ended = set()
        self._orders, self._replies = SimpleQueue(), SimpleQueue()
        self._http = httpx.Client(
            base_url=f"{worker.http.base_url}/v1/workers/links/{self.id}",
            headers=worker.http.headers,
            timeout=90,
            trust_env=False,
            verify=False,
        )
        params = {name: worker.offer[name] for name in ("name", "boot")}
        request = self._http.build_request("GET", "orders", params=params)
        self._reply = self._http.send(request, stream=True).raise_for_status()
        self._replies.put(PING)
        self._threads = [threading.Thread(target=each) for each in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._replies.put(None)
        for thread in self._threads:
            thread.join()
        self._http.close()

    def take(self):
        return self._orders.get(timeout=60)

    def send(self, *replies):
        self._replies.put(b"".join(reply.line() for reply in replies))

    def answer(self, order, rows):
        text = "".join(json.dumps(row) + "\n" for row in rows)
        self.send(Output(id=order.id, text=text), Ended(id=order.id))

    def fail(self, order, code, message="Scripted."):
        self.send(failed(order.id, code, message))

    def content(self, order, name):
        """Of a file of its rows, whichever way it came."""
        return order.contents.get(name) or self.worker.fetch(order.files[name])

    def weights(self, order):
        return self.worker.fetch(self.models[order.model].weights)

    def _write(self):
        def body():
            yield from iter(self._replies.get, None)
            raise httpx.WriteError("Hung up, as a worker that dies.")

        with suppress(httpx.TransportError):
            self._http.post("replies", content=body())

    def _read(self):
        with suppress(httpx.TransportError):
            for line in self._reply.iter_lines():
                self._obey(ORDER.validate_json(line)) if line else self._replies.put(PING)
        self._reply.close()

    def _obey(self, order):
        if isinstance(order, Load):
            self.models[order.id] = order
        if isinstance(order, End):
            self.ended.add(order.id)
            self.models.pop(order.id, None)
        elif isinstance(order, Load) and self.loads:
            self.send(Began(id=order.id))
        elif isinstance(order, Predict) and self.always:
            self.answer(order, [self.always] * order.manifest.rows)
        elif not isinstance(order, Heard | Keep):
            self._orders.put(order)
