"""DataParallel: one process, with a thread for each device."""

import copy
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import data_parallel
from torch.utils._pytree import tree_map

from trainport_worker.strategies.strategy import Strategy


class DataParallel(Strategy):
    names = ("dp",)

    def place(self) -> None:
        # On GPUs the weights are flattened to be copied, which undoes channels-last.
        self.model.place(self.device, channels_last=self.device.type == "cpu")

    def wrap(self, module: nn.Module) -> nn.Module:
        devices = self.request.devices
        if self.device.type == "cpu":
            return CpuReplicas(module, devices)
        api: dict[str, Callable[..., nn.Module]] = {
            "module": nn.DataParallel,
            "functional": FunctionalDataParallel,
        }
        return api[self.request.spec.parallel.dp_api](module, device_ids=list(range(devices)))

    def smallest_forward(self, rows: int) -> int:
        return (rows - 1) % math.ceil(rows / self.request.devices) + 1

    def exchange_share(self, step_seconds: float) -> float | None:
        # On GPUs the gradients are gathered inside autograd; on a CPU they are shared.
        return 0.0 if self.device.type == "cpu" or self.request.devices == 1 else None


class FunctionalDataParallel(nn.Module):
    def __init__(self, module: nn.Module, device_ids: list[int]) -> None:
        super().__init__()
        self.module = module
        self.device_ids = device_ids

    def forward(self, *inputs: Tensor) -> Tensor:
        return data_parallel(self.module, inputs, self.device_ids)


class CpuReplicas(nn.Module):
    """DataParallel for CPU slots, where torch's own class silently runs the module just once.

    The replicas share their parameters, so the gradients add up by themselves. Each has its own
    buffers, and as in DataParallel only the first one's updates last.
    """

    def __init__(self, module: nn.Module, count: int) -> None:
        super().__init__()
        shared = {id(parameter): parameter for parameter in module.parameters()}
        copies = [copy.deepcopy(module, dict(shared)) for _ in range(count - 1)]
        self.replicas = nn.ModuleList([module, *copies])
        self._buffer_pairs = [
            pair for other in copies for pair in zip(other.buffers(), module.buffers(), strict=True)
        ]
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="replica")

    def forward(self, *inputs: Tensor) -> Any:
        for own, original in self._buffer_pairs:
            own.copy_(original)
        shares = list(zip(*(tensor.chunk(len(self.replicas)) for tensor in inputs), strict=True))
        grad_enabled, cores = torch.is_grad_enabled(), torch.get_num_threads()
        cores_each = max(1, cores // len(shares))

        def run(replica: nn.Module, share: tuple[Tensor, ...]) -> Any:
            # A thread inherits neither of these.
            if torch.get_num_threads() != cores_each:
                torch.set_num_threads(cores_each)
            with torch.set_grad_enabled(grad_enabled):
                return replica(*share)

        return tree_map(_gather, *self._threads.map(run, self.replicas, shares))


def _gather(*outputs: Any) -> Any:
    """As in DataParallel, a number from each replica becomes a vector."""
    return torch.cat(torch.atleast_1d(outputs)) if isinstance(outputs[0], Tensor) else outputs[0]
