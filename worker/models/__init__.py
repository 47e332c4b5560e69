"""The networks. A model's name is its module's name, and the module has a `build(card)`.

A model with a method `penalty(*inputs)` has that sum minimised too, apart from the reported loss.
"""

import importlib
import pkgutil

from torch import nn

from trainport.card import Card

_MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}


def build_model(card: Card) -> nn.Module:
    """The plain model, with fresh weights drawn from torch's global generator."""
    module = _MODULES.get(card.model.name, _MODULES["torchvision_classifier"])
    model: nn.Module = module.build(card)
    return model
