"""The loop of a process of warm models: take the orders that have come, give each model a turn."""

import gc
import os
import socket
import threading
from pathlib import Path
from queue import SimpleQueue
from weakref import WeakValueDictionary

import psutil
import torch

from trainport.link import Began, Chat, End, Recommend
from trainport_worker.models.item_autoencoder import ItemAutoencoderModel
from trainport_worker.programs.serving.forward import Forward
from trainport_worker.programs.serving.language import Language
from trainport_worker.programs.serving.loading import load_model
from trainport_worker.programs.serving.recommending import Recommending
from trainport_worker.programs.serving.requests import Request
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.serving import LOCAL_ORDER, LocalLoad, LocalOrder, Threads


def main(agent: socket.socket) -> None:
    with torch.no_grad():
        _Server(agent).run()


class _Server:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._channel = Channel(agent)
        self._scratch_dir = Path(os.environ["TMPDIR"])
        self._orders: SimpleQueue[tuple[LocalOrder, Request | None]] = SimpleQueue()
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
        self._models: dict[int, Forward | Language] = {}
        self._leaving: list[Forward | Language] = []
        """Unloaded, but with requests yet to end."""

    def run(self) -> None:
        os.chdir(self._scratch_dir)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            for _ in range(self._orders.qsize() or int(not self._busy())):
                self._obey(*self._orders.get())
            for model in self._busy():
                model.take_turn()
            if self._leaving and not any(model.is_busy for model in self._leaving):
                self._leaving.clear()
                gc.collect()

    def _listen(self) -> None:
        """On a thread, so that a caller who hangs up is noticed between two tokens."""
        try:
            for line in self._agent.makefile("rb"):
                order, request = LOCAL_ORDER.validate_json(line), None
                if not isinstance(order, End | Threads):
                    request = Request(order.id, self._channel, self._scratch_dir)
                    self._requests[order.id] = request
                elif isinstance(order, End) and (abandoned := self._requests.get(order.id)):
                    abandoned.is_abandoned = True
                self._orders.put((order, request))
        finally:
            os._exit(1)

    def _obey(self, order: LocalOrder, request: Request | None) -> None:
        if isinstance(order, Threads):
            torch.set_num_threads(order.count)
        elif isinstance(order, End):
            if order.id in self._models:
                self._leaving.append(self._models.pop(order.id))
        elif request:
            with request.failing_alone():
                if isinstance(order, LocalLoad):
                    self._load(order)
                elif (model := self._models.get(order.model)) is None:
                    raise JobFailure("unloaded", "The model has just been unloaded.")
                elif isinstance(order, Chat):
                    assert isinstance(model, Language)
                    model.chat(order, request)
                elif isinstance(order, Recommend):
                    assert isinstance(model, Recommending)
                    model.recommend(order, request)
                else:
                    model.predict(order, request)

    def _load(self, order: LocalLoad) -> None:
        model, hardware = load_model(order)
        if model.metadata.inputs.kind == "chat":
            self._models[order.id] = Language(model, self._others_wait)
        elif isinstance(model, ItemAutoencoderModel):
            self._models[order.id] = Recommending(model, hardware)
        else:
            self._models[order.id] = Forward(model, hardware)
        memory_bytes = psutil.Process().memory_full_info().uss
        self._channel.send(Began(id=order.id, memory_bytes=memory_bytes))

    def _busy(self) -> list[Forward | Language]:
        return [model for model in (*self._models.values(), *self._leaving) if model.is_busy]

    def _others_wait(self, writing: Language) -> bool:
        return not self._orders.empty() or self._busy() != [writing]
