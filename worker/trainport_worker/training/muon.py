"""Muon for the hidden layers' matrices and filters, and AdamW for all other weights.

torch's own Muon takes neither filters nor the other weights, and always computes in bfloat16,
which most CPUs only emulate.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# A quintic that drives every singular value to about 1 in few steps.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# That of AdamW's usual update, so that one learning rate suits both.
_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Groups marked `is_hidden` get Muon. With an `rms`, their weights are held at that size."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        momentum: float,
        rms: float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "rms": rms})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            stepping = [weights for weights in group["params"] if weights.grad is not None]
            if not group["is_hidden"]:
                self._adamw(stepping, group)
                continue
            for weights in stepping:
                self._muon(weights, group)

    def _muon(self, weights: Tensor, group: dict[str, Any]) -> None:
        state, gradient, momentum = self.state[weights], weights.grad, group["momentum"]
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weights)
        velocity = state["momentum_buffer"].mul_(momentum).add_(gradient)
        nesterov = gradient.add(velocity, alpha=momentum).flatten(1)
        update = orthogonalized(nesterov, self._dtype).reshape(weights.shape)
        if group["rms"]:
            size = group["rms"] * math.sqrt(weights.numel())
            weights.mul_(size / torch.linalg.vector_norm(weights))
        elif group["weight_decay"]:
            weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.add_(update, alpha=-group["lr"] * _UPDATE_RMS * math.sqrt(max(nesterov.shape)))

    def _adamw(self, stepping: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weights] for weights in stepping]
        for weights, state in zip(stepping, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=weights.device)
                state["exp_avg"] = torch.zeros_like(weights)
                state["exp_avg_sq"] = torch.zeros_like(weights)
        adamw(
            stepping,
            [weights.grad for weights in stepping if weights.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """With its singular vectors, and singular values near 1, by the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T, dtype).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix
