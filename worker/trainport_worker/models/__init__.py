"""The networks: how each is built, and which of its weights train, decay and are saved."""

import torch
from torch import nn

from trainport.metadata import ModelMetadata
from trainport_worker.models.first_weights import load_first_weights
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.registry import find_kinds

MODELS = find_kinds(__name__, Model)  # type: ignore[type-abstract]


def initial_model(metadata: ModelMetadata, context: Context) -> Model:
    """The model as training first meets it: fresh, pretrained, or taken over from another job."""
    kind, seed = MODELS[metadata.model.name], context.spec.seed
    metadata.config = context.parent.config if context.parent else kind.read_config(context)
    context.seed_everything(seed)
    model = kind(metadata, seed, context.workspace)
    if context.request.files.checkpoint is None:
        load_first_weights(model, context)
    if metadata.model.freeze:
        model.freeze()
    return model


def build_model(metadata: ModelMetadata) -> nn.Module:
    """The plain network of a built-in model, with fresh weights."""
    return MODELS[metadata.model.name](metadata, seed=torch.initial_seed()).module
