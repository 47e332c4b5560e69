"""The trained weights that a job starts from: published, uploaded, or another job's."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainport.catalogue import GROWING_MODELS
from trainport.defaults.parts import some
from trainport.metadata import ModelMetadata
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure


def load_first_weights(model: Model, context: Context) -> None:
    metadata, parent = model.metadata, context.parent
    path = context.request.files.weights
    trained = model.learnt_part(_read(path)) if path else model.pretrained_state()
    if trained is None:
        return
    # Of a custom model on a custom dataset, only the check will tell the classes.
    is_known = metadata.classes is not None or metadata.inputs.kind != "custom"
    has_new_head = parent is not None and (
        context.has_new_target or (is_known and _head_of(parent) != _head_of(metadata))
    )
    if has_new_head:
        context.warn(
            "head_replaced",
            "The target, its classes or its scale is not that of init_from, so the last layer "
            "starts afresh.",
        )
    if parent and metadata.model.name in GROWING_MODELS:
        trained = _with_new_rows(trained, model.module)
    unused = _load(model, trained, new_head=has_new_head, may_lack_head=parent is None)
    if unused and path:
        context.warn(
            "weights_not_loaded",
            f"The weights have {some(unused)}, which this model does not use. Check that they are "
            "for this architecture.",
        )


def _head_of(metadata: ModelMetadata) -> object:
    return metadata.classes, metadata.outputs, metadata.target.mean, metadata.target.std


def _with_new_rows(trained: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Users, items and words that are new come last in their tables, and start afresh."""
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Embedding):
            continue
        known = trained[f"{name}.weight"]
        if known.shape[1] == layer.embedding_dim:
            trained[f"{name}.weight"] = torch.cat([known, layer.weight.detach()[len(known) :]])
    return trained


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        message = f"model.weights is not a whole safetensors file ({error}). Upload it again."
        raise JobFailure("invalid_model", message) from error


def _load(
    model: Model, trained: dict[str, Tensor], *, new_head: bool, may_lack_head: bool
) -> list[str]:
    """Returns the names that the model has no place for."""
    own, (head, _) = model.saved_state(), model.head()
    # Weights that were saved from inside DataParallel or DDP have this in front of every name.
    if all(name.startswith("module.") and name not in own for name in trained):
        trained = {name.removeprefix("module."): tensor for name, tensor in trained.items()}
    fitting = {
        name
        for name in own.keys() & trained.keys()
        if is_lazy(own[name]) or trained[name].shape == own[name].shape
    }
    # What lies in no layer is taken for the head's, unless it is like a ViT's class token.
    loose = {
        name for name in own if "." not in name and (is_lazy(own[name]) or own[name].dim() < 3)
    }
    is_published = bool(model.metadata.model.repo)
    in_head = {name for name in own if name.rpartition(".")[0] == head}
    in_head |= set() if is_published else loose
    optional = {name for name in own if name.endswith(".num_batches_tracked")}
    if new_head or (may_lack_head and not in_head <= fitting):
        fitting, optional = fitting - in_head, optional | in_head
    if unfit := [name for name in own if name not in fitting and name not in optional]:
        raise JobFailure(
            "invalid_model",
            f"The weights do not fit this model and data: they lack {some(unfit)}, or have other "
            "shapes there. Give weights of the same architecture.",
        )
    model.drawn = own.keys() - fitting
    model.start_from(own | {name: trained[name] for name in fitting})
    return sorted(trained.keys() - own.keys())
