"""Serves a ranking model: items for users, items like other items, and scores for pairs."""

import re
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.link import Recommend
from trainport.manifest import PADDED_NUMBER
from trainport.metadata import InteractionInputs
from trainport.ranking import Id, RecommendRequest
from trainport_worker.data.interactions.log import Log
from trainport_worker.models.item_autoencoder import (
    EXCLUDED,
    ItemAutoencoderModel,
    best_of,
    score_all,
)
from trainport_worker.programs.serving.forward import Arguments, Forward
from trainport_worker.programs.serving.requests import Request
from trainport_worker.runtime.hardware import Hardware

_ASKED_AT_ONCE = 128

Answer = dict[str, Any]


class Recommending(Forward):
    """Requests take turns, as predictions do."""

    _model: ItemAutoencoderModel

    def __init__(self, model: ItemAutoencoderModel, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        inputs = model.metadata.inputs
        assert isinstance(inputs, InteractionInputs)
        self._network, self._log = model.module, Log.from_state(model.log)
        self._users, self._items = _Places(inputs.users), _Places(inputs.items)
        self._item_ids = inputs.items
        self._are_numbers = model.metadata.columns[inputs.item_column] == "number"
        self._shares = self._log.likers_of_each_item(len(inputs.items)) / len(inputs.users)
        self._by_popularity = 1 + self._shares[1:].argsort(descending=True, stable=True)
        self._asking: deque[tuple[Request, Iterator[list[Answer]]]] = deque()

    @property
    def is_busy(self) -> bool:
        return super().is_busy or bool(self._asking)

    def recommend(self, order: Recommend, request: Request) -> None:
        self._asking.append((request, self._answers(order.asked)))

    def take_turn(self) -> None:
        super().take_turn()
        if not self._asking:
            return
        request, answers = self._asking.popleft()
        with request.failing_alone():
            if request.is_abandoned or (part := next(answers, None)) is None:
                request.end()
            else:
                request.send_lines(part)
                self._asking.append((request, answers))

    def _answers(self, asked: RecommendRequest) -> Iterator[list[Answer]]:
        role, ids = ("user", asked.users) if asked.users else ("item", asked.items or [])
        for start in range(0, len(ids), _ASKED_AT_ONCE):
            part = ids[start : start + _ASKED_AT_ONCE]
            find = self._for_users if asked.users else self._like_items
            yield [{role: id_} | found for id_, found in zip(part, find(part, asked), strict=True)]

    def _for_users(self, ids: list[Id], asked: RecommendRequest) -> Iterator[Answer]:
        history, strengths = self._log.rows(self._users.of(ids))
        excluded, upload = history * asked.exclude_seen, self._hardware.upload
        tastes = self._network.tastes(upload(history), upload(strengths))
        best = best_of(self._network.blocks(tastes, upload(excluded)), asked.k)
        return self._listed(best, strengths.any(1), excluded, asked.k)

    def _like_items(self, ids: list[Id], asked: RecommendRequest) -> Iterator[Answer]:
        items, upload = self._items.of(ids), self._hardware.upload
        # Nothing was learnt of an item that nobody liked.
        bias = upload((self._shares == 0) * EXCLUDED)
        own = upload(items)
        best = best_of(
            score_all(self._directions[own], self._directions, bias, own[:, None]), asked.k
        )
        return self._listed(best, self._shares[items] > 0, items[:, None], asked.k)

    @cached_property
    def _directions(self) -> Tensor:
        return F.normalize(self._network.decoder.weight)

    def _listed(
        self, best: tuple[Tensor, Tensor], are_known: Tensor, excluded: Tensor, count: int
    ) -> Iterator[Answer]:
        for row, (items, scores) in enumerate(zip(*(each.cpu() for each in best), strict=True)):
            if popular := not are_known[row]:
                items = self._by_popularity[: count + excluded.shape[1]]
                items = items[~torch.isin(items, excluded[row])][:count]
                scores = self._shares[items]
            listed = [
                {"item": self._id_of(item), "score": float(f"{score:.7g}")}
                for item, score in zip(items.tolist(), scores.tolist(), strict=True)
                if score > EXCLUDED / 2
            ]
            yield {"popular": popular, "items": listed}

    def _id_of(self, item: int) -> Id:
        text = self._item_ids[item - 1]
        if not self._are_numbers:
            return text
        return int(text) if text.lstrip("-").isdigit() else float(text)

    def _run(self, batch: Arguments) -> list[Answer]:
        """A pair's score is the one that `recommend` ranks by. An unknown item has none."""
        users, items = (each.cpu() for each in batch)
        history, strengths = self._log.rows(users)
        tastes = self._network.tastes(*map(self._hardware.upload, (history, strengths)))
        scores = self._network.score(tastes, batch[1][:, None]).flatten().cpu()
        are_known = strengths.any(1)
        scores = scores.where(are_known, self._shares[items])
        return [
            {"prediction": score if item else None}
            for score, item in zip(scores.tolist(), items.tolist(), strict=True)
        ]


class _Places:
    """Finds ids as a table's cells are found: as written, or else 7.0 and 007 as the number 7."""

    def __init__(self, known: list[str]) -> None:
        self._exact = {text: place for place, text in enumerate(known, 1)}

    def of(self, ids: list[Id]) -> Tensor:
        return torch.tensor([self._exact.get(str(id_)) or self._respelt(id_) for id_ in ids])

    def _respelt(self, id_: Id) -> int:
        plain = _plain(str(id_).strip())
        return (
            self._exact.get(str(id_).strip())
            or self._exact.get(plain)
            or self._padded.get(plain, 0)
        )

    @cached_property
    def _padded(self) -> dict[str, int]:
        """Of two spellings of one number, the shorter counts."""
        padded = [text for text in self._exact if text.startswith(("0", "-0")) or "." in text]
        return {_plain(text): self._exact[text] for text in sorted(padded, key=len, reverse=True)}


def _plain(text: str) -> str:
    return re.sub(PADDED_NUMBER, r"\1\2\3", text)
