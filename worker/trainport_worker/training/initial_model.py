"""The model as training first meets it: fresh, pretrained, or taken over from another job."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainport.defaults.parts import some
from trainport.metadata import ModelMetadata
from trainport_worker.data.context import Context
from trainport_worker.models import GROWING_MODELS, build_model, huggingface, torchvision_classifier
from trainport_worker.runtime.errors import JobFailure


def initial_model(metadata: ModelMetadata, context: Context) -> nn.Module:
    model = build_model(
        metadata, context.workspace, lambda: context.seed_everything(context.spec.seed)
    )
    if context.request.files.checkpoint is None and (trained := _trained_state(metadata, context)):
        parent = context.parent
        # Of a custom model on a custom dataset, only the check will tell the classes.
        is_known = metadata.classes is not None or metadata.inputs.kind != "custom"
        has_new_head = parent is not None and (
            context.has_new_target or (is_known and _head_of(parent) != _head_of(metadata))
        )
        if has_new_head:
            message = (
                "The target, its classes or its scale is not that of init_from, so the last layer "
                "starts afresh."
            )
            context.warn("head_replaced", message)
        if parent and metadata.model.name in GROWING_MODELS:
            trained = _with_new_rows(trained, model)
        _load(model, trained, new_head=has_new_head, may_lack_head=parent is None)
    if metadata.model.freeze:
        body = getattr(model, "base_model", model)
        body.requires_grad_(False)
        _head(model)[1].requires_grad_(True)
    return model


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


def _trained_state(metadata: ModelMetadata, context: Context) -> dict[str, Tensor] | None:
    if path := context.request.files.weights:
        try:
            return load_file(path)
        except SafetensorError as error:
            message = f"model.weights is not a whole safetensors file ({error}). Upload it again."
            raise JobFailure("invalid_model", message) from error
    if metadata.model.name == "huggingface":
        return huggingface.pretrained_state(metadata, context.repository)
    if metadata.model.weights == "imagenet":
        return torchvision_classifier.download_imagenet_state(metadata.model.name)
    return None


def _load(
    model: nn.Module, trained: dict[str, Tensor], *, new_head: bool, may_lack_head: bool
) -> None:
    own, (head, _) = model.state_dict(), _head(model)
    # Weights that were saved from inside DataParallel or DDP have this in front of every name.
    if all(name.startswith("module.") and name not in own for name in trained):
        trained = {name.removeprefix("module."): tensor for name, tensor in trained.items()}
    fitting = {
        name
        for name in own.keys() & trained.keys()
        if is_lazy(own[name]) or trained[name].shape == own[name].shape
    }
    in_head = {name for name in own if name.rpartition(".")[0] in (head, "")}
    optional = {name for name in own if name.endswith(".num_batches_tracked")}
    if new_head or (may_lack_head and not in_head <= fitting):
        fitting, optional = fitting - in_head, optional | in_head
    if unfit := [name for name in own if name not in fitting and name not in optional]:
        raise JobFailure(
            "invalid_model",
            f"The weights do not fit this model and data: they lack {some(unfit)}, or have other "
            "shapes there. Give weights of the same architecture.",
        )
    model.load_state_dict({name: trained[name] for name in fitting}, strict=False)


def _head(model: nn.Module) -> tuple[str, nn.Module]:
    """The last layer that has a weight for each output."""
    kinds = nn.Linear | nn.Conv2d | nn.Embedding
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, kinds)]
    return layers[-1] if layers else ("", model)
