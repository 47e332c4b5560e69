"""What a job's memory depends on, found with a model that has shapes and no numbers."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainport.catalogue import IMAGE_SETS
from trainport.defaults import place
from trainport.memory import Activations, MemoryProfile
from trainport.metadata import Label
from trainport.spec import LoraSpec, ResolvedSpec
from trainport_worker.data import load_data
from trainport_worker.data.dataset import FeedDataset, Subset
from trainport_worker.data.pixels import PixelFeed, image_inputs
from trainport_worker.data.source import Data
from trainport_worker.models import model_kind
from trainport_worker.models.blocks import find_blocks, recompute_in_backward
from trainport_worker.models.model import Model, Setting
from trainport_worker.programs.tracing import Tracer
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import EstimateRequest
from trainport_worker.runtime.precision import AUTOCAST_TYPES
from trainport_worker.runtime.seeds import epoch_order
from trainport_worker.tasks import TASKS
from trainport_worker.tasks.task import Task

# Rows are really loaded, and beyond so many their memory is extrapolated.
_MAX_ROWS = 32
_MAX_EPOCHS_SEARCHED = 4


def profile(request: EstimateRequest) -> MemoryProfile:
    context = Context(request, Hardware(), lambda code, message: None)
    spec, kind = request.spec, request.accelerator
    precision = place(spec, devices=1, accelerator=kind, has_bf16=request.has_bf16).precision
    data = _blank_images(context) if spec.dataset.name in IMAGE_SETS else load_data(context)
    task = TASKS[data.task](data, context)
    model = _without_weights(task, context, precision)
    activations, unused = [], set[str]()
    try:
        tracer = Tracer(model, task, context, precision, kind)
        activations = _trace(tracer, model, task, data, spec)
        unused = tracer.unused
    except Exception as error:  # Most often, it asks for the value of a tensor.
        print(f"The activations are not known: {error!r:.500}")
    return MemoryProfile(
        accelerator=kind,
        in_16_bits=AUTOCAST_TYPES[precision] is not None,
        activations=activations,
        **_parameters(model, unused),
    )


def _without_weights(task: Task, context: Context, precision: str) -> Model:
    kind = model_kind(task.metadata)
    kind.describe(task.metadata, context)
    setting = Setting(
        seed=context.spec.seed,
        workspace=context.workspace,
        data_root=context.request.data_root,
        precision=precision,
        weightless=True,
    )
    with context.workspace.blaming("model"), torch.device("meta"):
        model = kind(task.metadata, setting)
    if task.metadata.model.freeze:
        model.freeze()
    return model


def _trace(
    tracer: Tracer, model: Model, task: Task, data: Data, spec: ResolvedSpec
) -> list[Activations]:
    most = max(1, min(spec.batch_size, len(data.train), _MAX_ROWS))
    between = [] if data.has_fixed_shapes else [spec.micro_batch_size or math.isqrt(most)]
    counts, met = sorted({1, most, *(min(most, n) for n in between)}), _rows_met(data, spec)

    def peaks(subset: Subset, *, training: bool) -> list[int]:
        batches = (
            task.load(subset.dataset, _largest_of(subset, n), training=training) for n in counts
        )
        return [tracer.peak(batch, training=training) for batch in batches]

    validating = peaks(data.validation, training=False) if data.validation else [0] * len(counts)
    plain = peaks(met, training=True)
    checkpointed = peaks(met, training=True) if recompute_in_backward(model.module) else plain
    return [
        Activations(rows=rows, training=first, checkpointed=second, validating=third)
        for rows, first, second, third in zip(counts, plain, checkpointed, validating, strict=True)
    ]


def _rows_met(data: Data, spec: ResolvedSpec) -> Subset:
    """In the order of training. The longest rows are not likely to meet in one micro-batch."""
    indices = data.train.indices
    if not data.has_fixed_shapes and spec.shuffle:
        epochs = range(1, 1 + min(spec.epochs, _MAX_EPOCHS_SEARCHED))
        indices = torch.cat([indices[epoch_order(len(indices), spec.seed, n)] for n in epochs])
    return Subset(data.train.dataset, indices[: (spec.max_steps or len(indices)) * spec.batch_size])


def _largest_of(subset: Subset, rows: int) -> Tensor:
    indices = subset.indices.repeat(math.ceil(rows / len(subset)))
    micro_batches = indices[: len(indices) // rows * rows].view(-1, rows)
    sizes = subset.dataset.sizes(micro_batches)
    return micro_batches[0 if sizes is None else sizes.argmax()]


def _parameters(model: Model, unused: set[str]) -> dict[str, float]:
    """One that no gradient reaches takes no more than a frozen one."""
    module, spec = model.module, model.metadata.model
    every = dict(module.named_parameters())
    trained = [each for name, each in model.trained_parameters().items() if name not in unused]
    blocks = find_blocks(module)
    in_blocks = {weights for block in blocks for weights in block.parameters()}
    total = _count(every.values())
    counts: dict[str, float] = {
        "trained": _count(trained),
        "frozen": total - _count(trained),
        "largest_tensor": max((each.numel() for each in trained), default=0),
        "largest_block": max((_count(block.parameters()) for block in blocks), default=0),
        "outside_blocks": total - _count(in_blocks),
        "buffer_bytes": sum(buffer.nbytes for buffer in module.buffers()),
    }
    if not spec.repo:
        size_bytes = sum(each.nbytes for each in every.values())
        return counts | {"parameter_bytes": size_bytes / total if total else 4}
    # By its name, since GPT-2's linear layers are of a class of transformers' own.
    layers: list[Any] = [each for block in blocks for each in block.modules() if _is_linear(each)]
    own = [each.weight for each in layers if not (spec.lora and each.weight.requires_grad)]
    counts["linear"] = _count(own)
    if not spec.lora:
        counts["adapter"] = LoraSpec().rank * sum(sum(each.shape) for each in own)
    return counts


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _blank_images(context: Context) -> Data:
    """In place of a public set, which is not worth a download for its shapes."""
    name, hardware = str(context.spec.dataset.name), context.hardware
    known, channels = IMAGE_SETS[name], 3 if name.startswith("cifar") else 1
    inputs = image_inputs(context, [0.0] * channels, [1.0] * channels, stored_size=known.image_size)
    side, count = known.image_size, max(_MAX_ROWS, known.classes)
    pixels = torch.zeros(count, side, side, channels, dtype=torch.uint8)
    feed = PixelFeed(pixels.__getitem__, inputs, hardware)
    rows = Subset(
        FeedDataset(feed, torch.arange(count) % known.classes, hardware), torch.arange(count)
    )
    classes: list[Label] = list(range(known.classes))
    validation = Subset(rows.dataset, rows.indices[: count * bool(context.spec.dataset.validation)])
    return Data(inputs, rows, validation, str(context.spec.task), classes)
