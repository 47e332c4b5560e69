"""The networks. A model's name is its module's name, and the module has a `build(card)`.

A built-in model with a method `penalty(*inputs)` has that sum minimised too, unreported.
"""

import importlib
import pkgutil
from collections.abc import Callable

from torch import nn

from trainport.card import Card
from worker.custom.workspace import Workspace
from worker.models import custom

# With `init_from`, these get a row for each new user, item or word.
GROWING_MODELS = ("matrix_factorization", "ngram_bag")

_MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}


def build_model(
    card: Card, workspace: Workspace | None = None, seed: Callable[[], None] = lambda: None
) -> nn.Module:
    """The plain model, with fresh weights drawn from the global generators after `seed`."""
    if workspace and card.model.name == "custom":
        return custom.build(card, workspace, seed)
    seed()
    module = _MODULES.get(card.model.name, _MODULES["torchvision_classifier"])
    model: nn.Module = module.build(card)
    return model


def for_tensors(model: nn.Module, card: Card) -> nn.Module:
    """The model as one that takes its inputs as positional tensors."""
    return custom.Calling(model, card) if card.model.name == "custom" else model
