"""Turns a batch's gradient into new weights: unscale, clip, step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainport.spec import ResolvedOptimizer, ResolvedSpec
from trainport_worker.strategies.strategy import Strategy
from trainport_worker.training.muon import Muon
from trainport_worker.training.tensor_files import Writable, loaded

Groups = list[dict[str, Any]]


class Updater:
    def __init__(self, strategy: Strategy, spec: ResolvedSpec) -> None:
        self._strategy = strategy
        self._parameters = strategy.trained
        model, decay = strategy.model, spec.optimizer.weight_decay
        hidden = model.hidden_matrices() if spec.optimizer.name == "muon" else set()
        alike: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name, weights in self._parameters.items():
            alike.setdefault((model.decays(name), name in hidden), []).append(weights)
        groups = [
            {"params": parameters, "weight_decay": decay * decays, "is_hidden": is_hidden}
            for (decays, is_hidden), parameters in alike.items()
        ]
        self._optimizer = _OPTIMIZERS[spec.optimizer.name](groups, spec.optimizer, strategy)
        self._max_grad_norm = spec.max_grad_norm
        self.scaler = strategy.grad_scaler(enabled=spec.precision == "fp16")
        # It sets itself up at its first loss, and a rank may be dealt none before its first step.
        self.scaler.scale(next(iter(self._parameters.values())).new_zeros(()))

    def step(self, lr: float, *, measure: bool = False) -> float | None:
        """With `measure` it waits for the device, and returns the norm before any clipping."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        norm = None
        self.scaler.unscale_(self._optimizer)
        if self._max_grad_norm:
            norm = self._strategy.clip_gradients(self._max_grad_norm)
        elif measure:
            norm = self._strategy.gradient_norm()
        self.scaler.step(self._optimizer)
        self.scaler.update()
        for weights in self._parameters.values():
            weights.grad = None
        return norm.item() if measure and norm is not None else None

    def state(self) -> dict[str, Tensor]:
        """The optimizer's tensors, as `parameter name/key`."""
        return {
            f"{name}/{key}": value
            for name, weights in self._parameters.items()
            for key, value in self._optimizer.state.get(weights, {}).items()
        }

    def restore(self, state: Writable) -> None:
        for path, saved in state.items():
            name, _, key = path.rpartition("/")
            weights = self._parameters[name]
            # Fused kernels walk raw memory, so state that is not laid out like its parameter
            # (channels-last, say) would be applied to the wrong weights, with no error.
            like: Tensor = weights
            if key == "step":  # Unless it is fused, the optimizer reads each one on the host.
                is_fused = self._strategy.fuses_optimizer
                like = torch.empty((), device=weights.device if is_fused else "cpu")
            self._optimizer.state[weights][key] = torch.empty_like(like).copy_(loaded(saved))


def _sgd(groups: Groups, spec: ResolvedOptimizer, on: Strategy) -> torch.optim.Optimizer:
    sgd = torch.optim.SGD(groups, spec.lr, spec.momentum or 0, fused=on.fuses_optimizer)
    if spec.momentum:
        # Left to itself, fused SGD keeps uninitialised memory as momentum if the scaler skips the
        # first step, and raises if one parameter's first gradient comes later than the others'.
        for weights in (weights for group in groups for weights in group["params"]):
            sgd.state[weights]["momentum_buffer"] = torch.zeros_like(weights)
    return sgd


def _muon(groups: Groups, spec: ResolvedOptimizer, on: Strategy) -> torch.optim.Optimizer:
    is_coarse = on.request.spec.precision == "bf16" and on.device.type == "cuda"
    dtype = torch.bfloat16 if is_coarse else torch.float32
    return Muon(groups, spec.lr, spec.momentum or 0, on.model.hidden_rms, dtype)


_OPTIMIZERS: dict[str, Callable[[Groups, ResolvedOptimizer, Strategy], torch.optim.Optimizer]] = {
    "sgd": _sgd,
    "adam": lambda groups, spec, on: torch.optim.Adam(groups, spec.lr, fused=on.fuses_optimizer),
    "adamw": lambda groups, spec, on: torch.optim.AdamW(groups, spec.lr, fused=on.fuses_optimizer),
    "muon": _muon,
}
