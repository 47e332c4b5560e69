"""Turns a batch's gradient into new weights: unscale, clip, step."""

import torch
from torch import Tensor, nn

from trainport.spec import ResolvedOptimizer, ResolvedSpec


class Updater:
    def __init__(self, model: nn.Module, spec: ResolvedSpec, device_type: str) -> None:
        self._parameters = {
            name: weights for name, weights in model.named_parameters() if weights.requires_grad
        }
        self._optimizer = _build_optimizer(list(self._parameters.values()), spec.optimizer)
        self._max_grad_norm = spec.max_grad_norm
        self.scaler = torch.amp.GradScaler(device_type, enabled=spec.precision == "fp16")
        # It sets itself up at its first loss, and a rank may be dealt none before its first step.
        self.scaler.scale(next(iter(self._parameters.values())).new_zeros(()))

    def step(self, lr: float) -> None:
        self._optimizer.param_groups[0]["lr"] = lr
        if self._max_grad_norm:
            self.scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters.values(), self._max_grad_norm)
        self.scaler.step(self._optimizer)
        self.scaler.update()
        for weights in self._parameters.values():
            weights.grad = None

    def state(self) -> dict[str, Tensor]:
        """The optimizer's tensors, as `parameter name/key`."""
        return {
            f"{name}/{key}": value
            for name, weights in self._parameters.items()
            for key, value in self._optimizer.state.get(weights, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for path, saved in state.items():
            name, _, key = path.rpartition("/")
            weights = self._parameters[name]
            # Fused kernels walk raw memory, so state that is not laid out like its parameter
            # (channels-last, say) would be applied to the wrong weights, with no error.
            like = torch.empty((), device=weights.device) if key == "step" else weights
            self._optimizer.state[weights][key] = torch.empty_like(like).copy_(saved)


def _build_optimizer(
    parameters: list[nn.Parameter], spec: ResolvedOptimizer
) -> torch.optim.Optimizer:
    if spec.name != "sgd":
        adam = torch.optim.AdamW if spec.name == "adamw" else torch.optim.Adam
        return adam(parameters, spec.lr, weight_decay=spec.weight_decay, fused=True)
    momentum = spec.momentum or 0
    sgd = torch.optim.SGD(parameters, spec.lr, momentum, weight_decay=spec.weight_decay, fused=True)
    if momentum:
        # Left to itself, fused SGD keeps uninitialised memory as momentum if the scaler skips the
        # first step, and raises if one parameter's first gradient comes later than the others'.
        for weights in parameters:
            sgd.state[weights]["momentum_buffer"] = torch.zeros_like(weights)
    return sgd
