"""Makes BatchNorm behave the same however a batch's micro-batches are dealt to the ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorms:
    def __init__(self, module: nn.Module) -> None:
        self._layers = [
            layer
            for layer in module.modules()
            if isinstance(layer, _BatchNorm) and layer.track_running_stats
        ]
        self._tracking = True

    def __bool__(self) -> bool:
        return bool(self._layers)

    def hold_frozen(self) -> None:
        """A layer whose weights are frozen keeps the statistics that go with them."""
        for layer in self._layers:
            if layer.affine and not layer.weight.requires_grad:
                layer.eval()

    def track(self, tracking: bool) -> None:
        """Whether a training pass updates the running statistics and the batch counter."""
        if tracking != self._tracking:
            self._tracking = tracking
            for layer in self._layers:
                layer.track_running_stats = tracking

    @contextmanager
    def allowing_single_rows(self) -> Iterator[None]:
        """One value per channel has no variance, so such an input gets the running statistics."""
        with ExitStack() as hooks:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in self._layers:
                if layer.training:
                    hooks.enter_context(layer.register_forward_pre_hook(_evaluate_if_single))
                    hooks.enter_context(layer.register_forward_hook(_back_to_training))
            yield


def _evaluate_if_single(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    layer.training = inputs[0].numel() > inputs[0].shape[1]


def _back_to_training(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    layer.training = True
