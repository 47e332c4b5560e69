"""DataParallel for CPU slots, where torch's own class silently runs the module just once."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


class CpuReplicas(nn.Module):
    """Scatters a batch, runs a thread for each replica, and gathers the outputs.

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
