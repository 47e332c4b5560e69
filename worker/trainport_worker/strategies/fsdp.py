"""Fully sharded data parallel: a rank keeps some rows of each weight, and gathers block by block.

Vectors and scalars, such as norms and biases, stay whole on every rank. They are few, and so they
keep their 32 bits while a block's matrices travel in 16.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GroupMember
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

from trainport_worker.models.blocks import find_blocks
from trainport_worker.models.model import Model
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import RankRequest
from trainport_worker.runtime.precision import AUTOCAST_TYPES
from trainport_worker.strategies.exact_sum import ExactShardSum
from trainport_worker.strategies.gloo_exchange import GatherByBroadcasts, SumAtOwners
from trainport_worker.strategies.lockstep import Lockstep
from trainport_worker.strategies.strategy import Strategy


class FullySharded(Strategy):
    """The optimizer sees each shard as a plain tensor, so nothing beyond here meets a DTensor."""

    names = ("fsdp",)

    def __init__(
        self, model: Model, request: RankRequest, hardware: Hardware, group: RankGroup
    ) -> None:
        self._mesh = DeviceMesh.from_group(GroupMember.WORLD, hardware.device.type)  # type: ignore[arg-type]
        self._shard_sums: list[ExactShardSum] = []
        self._lockstep = Lockstep(group) if model.may_skip_parameters else None
        self._sharded: dict[nn.Parameter, DTensor] = {}
        super().__init__(model, request, hardware, group)
        self.needs_every_pass = True
        # A fused kernel rounds a tensor's last few values in its own way, and each shard has those.
        # And it skips a step if the ranks count one overflow among them, but not if they count two.
        self.fuses_optimizer = not request.spec.deterministic and request.spec.precision != "fp16"
        both = self.model.saved_state() | self.model.trained_parameters()
        self.whole_rows = {name: len(t) for name, t in both.items() if isinstance(t, DTensor)}

    def place(self) -> None:
        """`wrap` does it, a block at a time."""

    def wrap(self, module: nn.Module) -> nn.Module:
        root, network = _Root(module), self.model.module
        whole = [weights for weights in network.parameters() if weights.dim() < 2]
        for weights in whole:
            weights.data = weights.data.to(self.device, self.model.type_of(weights), copy=True)
        self._whole = set(whole)
        for layer in _recurrent_layers(network):
            # cuDNN would move the weights to a buffer of its own, which no later gather fills.
            layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
        units = _with_own_weights(find_blocks(network), network)
        fewer_bits = AUTOCAST_TYPES[self.request.spec.precision]
        for block in units:
            block.register_forward_hook(_unviewed)
            # cuDNN wants a recurrent layer's matrices in the type of its biases.
            self._shard(block, None if _recurrent_layers(block) else fewer_bits)
        # It has the embeddings, which autocast leaves in their own type too.
        self._root: Any = self._shard(root, None)
        register_fsdp_forward_method(root, "run")
        self.model.adapt_to(self.device)
        if self._lockstep:
            self._lockstep.watch(network, units, root)
        if self.model.runs_users_code:
            # In case that code drew from a generator that nobody seeded.
            self.group.copy_from_leader_([*whole, *network.buffers()])
        return root

    def optimized_parameters(self) -> dict[str, nn.Parameter]:
        trained = self.model.trained_parameters()
        for name, weights in trained.items():
            if isinstance(weights, DTensor):
                trained[name] = nn.Parameter(_local(weights))
                self._sharded[trained[name]] = weights
        return trained

    def summed_exactly(self) -> list[nn.Parameter]:
        return [weights for weights in self.trained.values() if weights not in self._sharded]

    def inspect(self, look: Callable[[], None]) -> None:
        with torch.no_grad():
            self._root.run(look)

    def backward(self, loss: Tensor) -> None:
        if self._lockstep:
            self._lockstep.fill_in_gradients(loss)
        super().backward(loss)

    @contextmanager
    def batch(self) -> Iterator[None]:
        with super().batch():
            yield
        for local, sharded in self._sharded.items():
            # Loading a state, or the first pass, may move a shard that needs padding.
            local.data = _local(sharded)
            local.grad = None if sharded.grad is None else _local(sharded.grad)
            sharded.grad = None
        if self._lockstep:
            shards = {name: w for name, w in self.trained.items() if w in self._sharded}
            self._lockstep.drop_unused_gradients(shards)

    @contextmanager
    def micro_batch(self, *, is_last: bool) -> Iterator[None]:
        for total in self._shard_sums:
            total.is_last = is_last
        with super().micro_batch(is_last=is_last):
            yield

    def gradient_norm(self) -> Tensor:
        gradients = {name: w.grad for name, w in self.trained.items() if w.grad is not None}
        counted = [
            gradient
            for name, gradient in gradients.items()
            if gradient.numel() and (self.group.is_leader or name in self.whole_rows)
        ]
        # In fp32 it would round by where the shards are cut.
        dtype = torch.float64 if self.request.spec.deterministic else None
        norms = torch._foreach_norm(counted or [torch.zeros(1, device=self.device)], 2, dtype=dtype)
        return self.group.sum_(torch.stack(norms).double().square().sum()).sqrt().float()

    def grad_scaler(self, *, enabled: bool) -> torch.amp.GradScaler:
        # An overflow in one rank's shard must make all of them skip the step.
        return ShardedGradScaler(self.device.type, enabled=enabled)

    def weights(self) -> dict[str, Tensor]:
        self._root.reshard()
        return {name: _local(tensor) for name, tensor in self.model.saved_state().items()}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self._root.reshard()
        state = self.model.saved_state()
        self.model.require_names(self.model.learnt_part(weights).keys())
        for name, tensor in state.items():
            if isinstance(tensor, DTensor):
                _local(tensor).copy_(weights[name])
            else:
                state[name] = weights[name]
        self.model.load_saved_state(state)

    def whole(self, name: str, part: Tensor) -> Tensor:
        if name not in self.whole_rows:
            return part
        like = torch.empty(self.whole_rows[name], *part.shape[1:], device="meta")
        layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
        sharded = DTensor.from_local(part.to(self.device), self._mesh, [Shard(0)], **layout)
        return sharded.full_tensor()

    def exchange_share(self, step_seconds: float) -> float | None:
        # The exchange is spread over both passes.
        return None if self.group.size > 1 else 0.0

    def _shard(self, unit: nn.Module, gathered_type: torch.dtype | None) -> Any:
        own = [w for w in unit.parameters() if w not in self._whole and not isinstance(w, DTensor)]
        for weights in own:
            # FSDP keeps only these rows, so no others are read from a mapped file.
            rows = self.group.rows_of(len(weights))
            placed = torch.empty(
                weights.shape, dtype=self.model.type_of(weights), device=self.device
            )
            placed[rows] = weights.data[rows]
            weights.data = placed
        is_exact = self.request.spec.deterministic
        policy = MixedPrecisionPolicy(
            param_dtype=gathered_type,
            reduce_dtype=torch.float64 if is_exact else torch.float32,
            cast_forward_inputs=False,
        )
        sharded = fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=self._whole)
        # The loss is already over the whole batch's weight, and gloo has no average.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        if self.device.type == "cpu":
            sharded.set_custom_all_gather(GatherByBroadcasts())
            sharded.set_custom_reduce_scatter(SumAtOwners())
        if is_exact and own:
            self._shard_sums.append(ExactShardSum())
            sharded.set_all_reduce_hook(self._shard_sums[-1])
        return sharded


class _Root(nn.Module):
    """The unit of all the weights that are in no block."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(*inputs)

    def run(self, function: Callable[[], None]) -> None:
        function()


def _with_own_weights(blocks: list[nn.Module], network: nn.Module) -> list[nn.Module]:
    """Those that have a matrix, and none that a layer outside them uses too."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        every = (layer.parameters(recurse=False) for layer in module.modules())
        return Counter(weights for own in every for weights in own if weights.dim() > 1)

    in_all = uses(network)
    found = ((block, uses(block)) for block in blocks)
    return [b for b, own in found if own and all(in_all[w] == n for w, n in own.items())]


def _recurrent_layers(module: nn.Module) -> list[nn.RNNBase]:
    return [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]


def _unviewed(block: nn.Module, inputs: Any, outputs: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers for the backward pass."""
    return tree_map_only(Tensor, lambda t: t.clone() if _is_view(t) else t, outputs)


def _is_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor._is_view()


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
