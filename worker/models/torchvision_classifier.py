"""Every classifier of torchvision's, by its name there."""

from torch import nn
from torchvision.models import get_model, list_models

from trainport.card import Card

# Their auxiliary heads would make the output a tuple in training.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build(card: Card) -> nn.Module:
    name = card.model.name
    options = {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}
    model: nn.Module = get_model(name, num_classes=card.outputs, **options)
    return model


def needs_rgb(name: str) -> bool:
    return name in list_models()
