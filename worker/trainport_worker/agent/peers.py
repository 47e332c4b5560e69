"""What an attempt knows of its nodes on other workers, and what it tells them.

With no other node, every question here is answered at once.
"""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any

from trainport.protocol import Assignment, NodeState, Phase
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.network import unreachable_message


class Peers:
    def __init__(self, assignment: Assignment, on_news: Callable[[], None]) -> None:
        self.all = [NodeState()] * len(assignment.nodes)
        self._names = [node.name for node in assignment.nodes]
        self._index = assignment.node
        self._on_news = on_news
        self._heard = asyncio.Event()

    def __bool__(self) -> bool:
        return len(self.all) > 1

    @property
    def own(self) -> NodeState:
        return self.all[self._index]

    @property
    def _others(self) -> list[NodeState]:
        return self.all[: self._index] + self.all[self._index + 1 :]

    def tell(self, **changes: Any) -> None:
        if any(getattr(self.own, name) != value for name, value in changes.items()):
            changes["serial"] = self.own.serial + 1
            self.all[self._index] = self.own.model_copy(update=changes)
            if self:
                self._on_news()

    def hear(self, nodes: list[NodeState]) -> None:
        self.all = [self.own if index == self._index else new for index, new in enumerate(nodes)]
        self._heard.set()

    def any_in(self, *phases: Phase) -> bool:
        return any(other.phase in phases for other in self._others)

    @property
    def any_busy(self) -> bool:
        return any(other.busy for other in self._others)

    @property
    def any_stopping(self) -> bool:
        return any(other.stopping for other in self._others)

    @property
    def meeting_point(self) -> tuple[str, int] | None:
        """Known once the ranks of all nodes have arrived."""
        first = self.all[0]
        is_early = any(node.phase in ("fetching", "fetched") for node in self.all)
        return (first.host, first.port) if first.host and first.port and not is_early else None

    @property
    def addresses(self) -> str:
        nodes = zip(self._names, self.all, strict=True)
        return ", ".join(f"{node.host} ({name})" for name, node in nodes)

    async def agree_on_checkpoint(self, step: int | None) -> int | None:
        """The same step once every node has it, or an earlier one that another went back to."""

        def earliest() -> int | None:
            steps = [node.checkpoint_step for node in self.all if node.phase != "fetching"]
            return min(steps, key=lambda step: -1 if step is None else step)

        def all_have_it() -> bool:
            return all(n.phase != "fetching" and n.checkpoint_step == step for n in self.all)

        self.tell(phase="fetched", checkpoint_step=step)
        await self._until(lambda: earliest() != step or all_have_it())
        return earliest()

    def require_common_network(self) -> None:
        """Loopback would lead a rank on another machine to some port of its own."""
        if len({ip_address(node.host).is_loopback for node in self.all if node.host}) > 1:
            trouble = f"Of the addresses {self.addresses}, only some are loopback."
            raise JobFailure("unreachable", unreachable_message(trouble))

    async def until_all_ended(self) -> None:
        await self._until(lambda: not self.any_in("fetching", "fetched", "arrived"))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._heard.clear()
            await self._heard.wait()
