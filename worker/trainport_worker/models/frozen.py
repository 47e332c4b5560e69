"""A network of which only the head trains, and which can be fed its backbone's features."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]
# What the heads of torchvision, timm and transformers have after a layer.
_ACTIVATIONS: tuple[Activation, ...] = (lambda x: x.flatten(1), F.relu, torch.tanh, F.gelu, F.silu)


class _Call(NamedTuple):
    layer: str
    input: Tensor
    output: Tensor


class Frozen(nn.Module):
    """It runs as in evaluation, with no dropout, so a row's features are always the same."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.takes_features = False
        # Filled in place, since DataParallel's replicas are shallow copies.
        self.head: dict[str, Activation] = {}
        """The trained layers in their order, each with what follows it. Empty unless that is all
        there is between a row's features and its outputs."""
        self._recording: threading.local | None = None
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *inputs: Tensor) -> Any:
        if self.takes_features:
            (features,) = inputs
            for name, activation in self.head.items():
                features = activation(self.model.get_submodule(name)(features))
            return features
        if self._recording is None:
            return self.model(*inputs)
        calls: list[_Call] = []
        self._recording.calls = calls
        outputs = self.model(*inputs)
        if not self.head:
            self.head.update(_as_chain(calls, outputs))
        return calls[0].input.float() if calls else outputs

    @contextmanager
    def giving_features(self, trained: set[str]) -> Iterator[None]:
        """Meanwhile a pass returns what the first of these layers gets, and finds `head`."""
        self._recording = threading.local()
        with ExitStack() as stack:
            stack.callback(setattr, self, "_recording", None)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name in trained:
                layer = self.model.get_submodule(name)
                stack.enter_context(layer.register_forward_hook(partial(self._record, name)))
            yield

    def _record(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        assert self._recording is not None
        self._recording.calls.append(_Call(name, inputs[0].clone(), output.clone()))


def _as_chain(calls: list[_Call], outputs: Tensor) -> dict[str, Activation]:
    # A decoder scores every token, and SqueezeNet every place.
    if not calls or any(size > 1 for size in calls[0].input.shape[2:]):
        return {}
    chain = {}
    for call, following in pairwise([*calls, _Call("", outputs, outputs)]):
        fitting = (each for each in _ACTIVATIONS if torch.equal(each(call.output), following.input))
        if (activation := next(fitting, None)) is None or call.layer in chain:
            return {}
        chain[call.layer] = activation
    return chain
