"""A network's repeated blocks, which are the units of both sharding and recomputation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainport_worker.runtime.errors import JobFailure


def find_blocks(network: nn.Module) -> list[nn.Module]:
    """The outermost members of its lists of layers, unless it names its own as `fsdp_blocks`."""
    named = getattr(network, "fsdp_blocks", None)
    if named is None:
        return list(dict.fromkeys(_blocks_in(network, _size(network))))
    own = set(network.modules()) - {network}
    if not isinstance(named, list) or not all(isinstance(b, nn.Module) and b in own for b in named):
        message = "The model's fsdp_blocks must be a plain list of its own submodules. Make it so."
        raise JobFailure("invalid_model", message)
    # Inner ones first, as each takes the parameters that no other has taken.
    return [module for module in reversed([*network.modules()]) if module in named]


def recompute_in_backward(network: nn.Module) -> bool:
    """Apply activation checkpointing, and say whether there was a block to apply it to."""
    # A single layer keeps nothing but its input as it is.
    blocks = [block for block in find_blocks(network) if any(True for _ in block.children())]
    for block in blocks:
        # Not a wrapper, which would change the weights' names.
        block.__class__ = _recomputing(type(block))  # type: ignore[arg-type]
    return bool(blocks)


def _blocks_in(module: nn.Module, total: int) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):  # Its parts run no hooks.
        return
    for child in module.children():
        inner = list(_blocks_in(child, total))
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_member and _size(child) and not _only_groups(child, inner, total):
            yield child
        else:
            yield from inner


def _only_groups(member: nn.Module, inner: list[nn.Module], total: int) -> bool:
    """Whether it is a stage or a whole encoder, rather than a block."""
    if isinstance(member, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return True
    if isinstance(member, torch.jit.ScriptModule):
        return True
    has_blocks = any(True for block in inner for _ in block.children())
    if isinstance(member, nn.Sequential) and has_blocks:
        return True
    return len(inner) > 1 and 2 * _size(member) > total and has_blocks


def _size(module: nn.Module) -> int:
    return sum(weights.numel() for weights in module.parameters())


@cache
def _recomputing(kind: Any) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled()):
            return kind.forward(self, *args, **kwargs)
        options: dict[str, Any] = {"use_reentrant": False}
        if not torch.compiler.is_compiling():
            options["context_fn"] = lambda: (nullcontext(), _with_spare_buffers(self))
        return checkpoint(lambda *inputs: kind.forward(self, *inputs, **kwargs), *args, **options)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


@contextmanager
def _with_spare_buffers(block: nn.Module) -> Iterator[None]:
    """Or the second pass would update BatchNorm's running statistics again."""
    kept = [(layer, dict(layer._buffers)) for layer in block.modules() if layer._buffers]
    for layer, buffers in kept:
        layer._buffers.update(
            {name: each.clone() for name, each in buffers.items() if each is not None}
        )
    try:
        yield
    finally:
        for layer, buffers in kept:
            layer._buffers.update(buffers)
