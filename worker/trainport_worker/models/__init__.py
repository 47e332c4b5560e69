"""The networks. A model's name is its module's name, and the module has a `build(card)`.

A built-in model with a method `penalty(*inputs)` has that sum minimised too, unreported.
"""

import importlib
import pkgutil
from collections.abc import Callable

from torch import nn

from trainport.metadata import ModelMetadata
from trainport_worker.models import custom
from trainport_worker.runtime.workspace import Workspace

# With `init_from`, these get a row for each new user, item or word.
GROWING_MODELS = ("matrix_factorization", "ngram_bag")

_MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}


def build_model(
    metadata: ModelMetadata,
    workspace: Workspace | None = None,
    seed: Callable[[], None] = lambda: None,
) -> nn.Module:
    """The plain model, with fresh weights drawn from the global generators after `seed`."""
    if workspace and metadata.model.name == "custom":
        return custom.build(metadata, workspace, seed)
    seed()
    module = _MODULES.get(metadata.model.name, _MODULES["torchvision_classifier"])
    model: nn.Module = module.build(metadata)
    return model


def for_tensors(model: nn.Module, metadata: ModelMetadata) -> nn.Module:
    """The model as one that takes its inputs as positional tensors."""
    return custom.Calling(model, metadata) if metadata.model.name == "custom" else model
