"""Keeps sharded ranks in step when the model's path may depend on its rows.

FSDP pairs the ranks' exchanges by their order alone. Ranks that ran different blocks, or got
gradients for different weights, would hang, or mix up tensors of one size with no error.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import disable as uncompiled
from torch.utils._pytree import tree_leaves

from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.group import RankGroup

_END = -1


class Lockstep:
    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._gathered: dict[str, Tensor] = {}
        """By name, the whole weights that FSDP lends to the layers. It makes each just once."""
        self._unseen: dict[nn.Module, dict[str, tuple[nn.Module, str]]] = {}
        self._used: set[str] = set()
        self._output_nodes: list[set[Any]] = []
        """For each block, the nodes of this pass's graph at which it is gathered again."""

    def watch(self, network: nn.Module, blocks: list[nn.Module], root: nn.Module) -> None:
        names = {w: name for name, w in network.named_parameters() if w.requires_grad}
        for unit in (*blocks, root):
            self._unseen[unit] = {
                names.pop(weights): (layer, attribute)
                for layer in unit.modules()
                for attribute, weights in layer.named_parameters(recurse=False)
                if weights in names and weights.dim() > 1
            }
            unit.register_forward_pre_hook(uncompiled(self._note_gathered))
        agree_on = uncompiled(self._agree_on)
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(agree_on, number), prepend=True)
            nodes: set[Any] = set()
            self._output_nodes.append(nodes)
            block.register_forward_hook(partial(uncompiled(_note_outputs), nodes))
        root.register_forward_hook(partial(agree_on, _END))

    def fill_in_gradients(self, loss: Tensor) -> None:
        """Give a zero to each weight that this loss does not depend on. All must enter."""
        graph = _graph_of(loss)
        self._agree_on_backward(graph)
        reached = {node.variable for node in graph if hasattr(node, "variable")}
        for name, weights in self._gathered.items():
            if weights in reached:
                self._used.add(name)
            else:
                weights.grad = torch.zeros_like(weights)

    def drop_unused_gradients(self, shards: dict[str, nn.Parameter]) -> None:
        """Those that no rank made, since a zero would set off weight decay. All must enter."""
        # Reentrant checkpointing hides its weights from the graph, and only their values tell.
        local_used = [
            name in self._used or (weights.grad is not None and bool(weights.grad.any()))
            for name, weights in shards.items()
        ]
        global_used = self._group.sum_(torch.tensor(local_used, dtype=torch.int32)).tolist()
        for weights, is_used in zip(shards.values(), global_used, strict=True):
            if not is_used:
                weights.grad = None
        self._used.clear()

    def _note_gathered(self, unit: nn.Module, _: Any) -> None:
        for name, (layer, attribute) in self._unseen.pop(unit, {}).items():
            self._gathered[name] = getattr(layer, attribute)

    def _agree_on(self, number: int, *_: Any) -> None:
        """Through gloo, so that it need not wait for a GPU."""
        total, squares = self._group.sum_(torch.tensor([number, number**2])).tolist()
        if total**2 != self._group.size * squares:
            raise _parted("ran different blocks of the model")

    def _agree_on_backward(self, graph: set[Any]) -> None:
        is_visited = [not nodes.isdisjoint(graph) for nodes in self._output_nodes]
        for nodes in self._output_nodes:
            nodes.clear()
        visits = self._group.sum_(torch.tensor(is_visited, dtype=torch.int32))
        if (visits % self._group.size).any():
            raise _parted("have losses that depend on different blocks of the model")


def _parted(how: str) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"The ranks {how}, and under fsdp they gather each one together. Turn off layer dropping. "
        "In a model of your own, list only the blocks that every pass runs and uses, as "
        "`self.fsdp_blocks = [...]`. Or use ddp.",
    )


def _note_outputs(nodes: set[Any], block: nn.Module, inputs: Any, outputs: Any) -> None:
    nodes.update(each.grad_fn for each in tree_leaves(outputs) if isinstance(each, Tensor))


def _graph_of(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return seen
