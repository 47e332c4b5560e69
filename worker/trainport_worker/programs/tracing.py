"""Runs a model on fake tensors, which have only shapes and types, and counts their bytes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainport.spec import Accelerator
from trainport_worker.data.dataset import Batch
from trainport_worker.models.blocks import find_blocks
from trainport_worker.models.huggingface.language import LanguageModel
from trainport_worker.models.model import CPU, Model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.precision import in_precision
from trainport_worker.tasks.own_outputs import fit_task
from trainport_worker.tasks.task import Task
from trainport_worker.training.batch_norm import BatchNorms

# The first may keep less than the others, if its input needs no gradient.
_BLOCKS_RUN = 2


class Tracer:
    """It takes over a model that was built on the meta device."""

    def __init__(
        self, model: Model, task: Task, context: Context, precision: str, kind: Accelerator
    ) -> None:
        self._model, self._task, self._context = model, task, context
        self._precision, self._kind = precision, kind
        # Meta tensors will not do: autocast ignores them, and attention takes its slow path.
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._is_fake = False
        self._like_blocks: list[list[nn.Module]] = []
        self._skipped: set[nn.Module] = set()
        self.unused = set(model.trained_parameters())
        """The trained parameters that no gradient has reached."""

    def peak(self, batch: Batch, *, training: bool) -> int:
        """Of a micro-batch's inputs, activations and their gradients. Nothing of the weights'."""
        if not self._is_fake:
            self._prepare(batch)
        plain, ledger = self._model.module, _Ledger(self._model.module)
        module = in_precision(self._model.as_called(), self._precision, CPU).train(training)
        with ExitStack() as stack:
            for manager in (self._mode, self._attention(), self._skipping(ledger), ledger):
                stack.enter_context(manager)
            stack.enter_context(BatchNorms(module).allowing_single_rows())
            stack.enter_context(torch.set_grad_enabled(training))
            inputs, targets = tree_map_only(Tensor, _blank, tuple(batch))
            loss = self._task.loss_sum(module(*inputs), targets)
            if training:
                loss.backward()
        if training:
            skipped = {weights for block in self._skipped for weights in block.parameters()}
            reached = {n for n, w in plain.named_parameters() if w.grad is not None or w in skipped}
            self.unused -= reached
        peak = ledger.peak(without=[w.grad for w in plain.parameters() if w.grad is not None])
        plain.zero_grad()
        return peak

    def _prepare(self, batch: Batch) -> None:
        module = self._model.as_called().eval()
        if any(map(is_lazy, module.parameters())):
            with torch.device("meta"):
                module(*(tensor.to("meta") for tensor in batch.inputs))
        _make_fake(self._model.module, self._mode)
        rows = (list(like) for _, like in groupby(find_blocks(self._model.module), key=_likeness))
        self._like_blocks = [blocks for blocks in rows if len(blocks) > _BLOCKS_RUN]
        self._is_fake = True
        if self._context.spec.runs_code:
            with self._mode:
                inputs, targets = tree_map_only(Tensor, _blank, tuple(batch))
                self._task = fit_task(self._task, module(*inputs), targets, self._context)
        if isinstance(self._model, LanguageModel):
            try:
                self._model.scorer.use_packing(True)
                self.peak(batch, training=False)
            except Exception:  # Then a rank pads its rows too.
                self._model.scorer.use_packing(False)

    def _attention(self) -> Any:
        if self._kind == "cpu":
            return ExitStack()
        # Under `deterministic`, a GPU's fused kernels are turned off.
        is_plain = self._context.spec.deterministic
        return sdpa_kernel(SDPBackend.MATH) if is_plain else _attention_as_on_gpu()

    @contextmanager
    def _skipping(self, ledger: "_Ledger") -> Iterator[None]:
        """Of a row of like blocks only the first few run, so that 80 take no longer than 2."""
        with ExitStack() as stack:
            for blocks in self._like_blocks:
                repeat = _Repeat(blocks[_BLOCKS_RUN - 1], ledger, self._skipped, stack)
                for block in blocks[_BLOCKS_RUN:]:
                    repeat.stand_in_for(block)
            yield


class _Repeat:
    """Has later blocks give what one block gave, and take as much memory as it did."""

    def __init__(
        self, sample: nn.Module, ledger: "_Ledger", skipped: set[nn.Module], stack: ExitStack
    ) -> None:
        self._ledger, self._skipped, self._stack = ledger, skipped, stack
        self._began = self._ended = self._repeated_bytes = 0
        self._handed_on: list[tuple[int, int]] = []
        self._output: Any = None
        stack.enter_context(sample.register_forward_pre_hook(self._before))
        stack.enter_context(sample.register_forward_hook(self._after))

    def stand_in_for(self, block: nn.Module) -> None:
        self._stack.callback(delattr, block, "forward")
        block.forward = partial(self._forward, block, block.forward)

    def _before(self, _: nn.Module, inputs: Any) -> None:
        self._began = len(self._ledger.entries)
        for tensor in _tensors(inputs)[:1]:
            if tensor.requires_grad:
                tensor.register_hook(self._release)

    def _release(self, _: Tensor) -> None:
        """The backward pass has left the sample behind, and so all the blocks after it."""
        self._ledger.entries.append((-1, -self._repeated_bytes))
        self._repeated_bytes = 0

    def _after(self, _: nn.Module, inputs: Any, output: Any) -> None:
        self._ended, self._output = len(self._ledger.entries), output
        keeps_shape = _shapes(inputs)[:1] == _shapes(output)[:1]
        self._handed_on = _identity(output) if keeps_shape else []

    def _forward(self, block: nn.Module, real: Callable[..., Any], *args: Any, **named: Any) -> Any:
        # Only where each block takes just what the one before it gave.
        if not self._handed_on or _identity(args) != self._handed_on:
            return real(*args, **named)
        self._skipped.add(block)
        if torch.is_grad_enabled() and any(t.requires_grad for t in _tensors(self._output)):
            self._repeated_bytes += self._ledger.repeat(self._began, self._ended)
        return self._output


class _Ledger(TorchDispatchMode):
    """Every allocation and release, in order."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries: list[tuple[int, int]] = []
        """The allocation's number, and the change in bytes."""
        state = [*module.parameters(), *module.buffers()]
        self._state = {id(tensor.untyped_storage()) for tensor in state}
        self._alive: dict[int, int] = {}
        """The numbers of allocations, by the ids of their storages."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        # Autocast's copies of the weights depend on the strategy, and are counted apart.
        if func is torch.ops.aten._to_copy.default and id(args[0].untyped_storage()) in self._state:
            self._enter(outputs.untyped_storage(), 0)
        for tensor in _tensors(outputs):
            storage = tensor.untyped_storage()
            self._enter(storage, storage.nbytes())
        return outputs

    def repeat(self, start: int, end: int) -> int:
        """Count once more what was allocated in this span and is still alive."""
        alive = set(self._alive.values())
        kept = sum(size for number, size in self.entries[start:end] if number in alive)
        self.entries.append((-1, kept))
        return kept

    def peak(self, without: list[Tensor]) -> int:
        left_out = {self._alive.get(id(tensor.untyped_storage())) for tensor in without}
        changes = (size for number, size in self.entries if number not in left_out)
        return max(accumulate(changes, initial=0))

    def _enter(self, storage: Any, size: int) -> None:
        key, number = id(storage), len(self.entries)
        if key not in self._alive and key not in self._state:
            self._alive[key] = number
            self.entries.append((number, size))
            weakref.finalize(storage, self._release, key, size)

    def _release(self, key: int, size: int) -> None:
        self.entries.append((self._alive.pop(key), -size))


@contextmanager
def _attention_as_on_gpu() -> Iterator[None]:
    """A CPU's fused kernel has no dropout, and would fall back to whole matrices of attention."""
    attend = F.scaled_dot_product_attention

    def without_dropout(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        return attend(query, key, value, attn_mask, 0.0, *args, **options)

    F.scaled_dot_product_attention = without_dropout
    try:
        yield
    finally:
        F.scaled_dot_product_attention = attend


def _make_fake(model: nn.Module, mode: FakeTensorMode) -> None:
    """Tied weights stay tied."""
    fakes: dict[Tensor, Tensor] = {}
    for layer in model.modules():
        tables: list[dict[str, Any]] = [layer._parameters, layer._buffers, vars(layer)]
        for table in tables:
            for name, tensor in table.items():
                if isinstance(tensor, Tensor) and tensor not in fakes:
                    fakes[tensor] = FakeTensor(mode, torch.empty_like(tensor, device="meta"), CPU)
                    if isinstance(tensor, nn.Parameter):
                        fakes[tensor] = nn.Parameter(fakes[tensor], tensor.requires_grad)
                if isinstance(tensor, Tensor):
                    table[name] = fakes[tensor]


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)


def _likeness(block: nn.Module) -> object:
    return type(block), [(each.shape, each.requires_grad) for each in block.parameters()]


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _identity(nest: Any) -> list[tuple[int, int]]:
    """Of its first tensor. An operation in place changes it."""
    return [(id(tensor), tensor._version) for tensor in _tensors(nest)[:1]]


def _shapes(nest: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors(nest)]
