"""A network for small images that learns in a few epochs, after the CIFAR-10 speed records."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainport_worker.models.model import Model

_PATCH = 2
_PIXELS_FOR_WHITENING = 2**20
# Added to each variance, or a direction in which the images hardly vary would be all noise.
_VARIANCE_FLOOR = 5e-4
_HEAD_SCALE = 4


class Whitening(nn.Module):
    """Gives each small patch's principal components with a variance of 1. It is never trained."""

    filters: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        size = channels * _PATCH**2
        # Each with both signs, so that the activation loses nothing.
        self.width = 2 * size
        self.register_buffer("filters", _both_signs(torch.eye(size)).unflatten(1, (-1, 2, 2)))
        self.register_buffer("shift", torch.zeros(self.width))

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images.cpu(), _PATCH).transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches.cov(correction=0))
        filters = _both_signs((directions / (variances + _VARIANCE_FLOOR).sqrt()).T)
        self.filters.copy_(filters.view_as(self.filters))
        self.shift.copy_(-filters @ patches.mean(1))

    def forward(self, images: Tensor) -> Tensor:
        return F.gelu(F.conv2d(images, self.filters, self.shift))


class ShiftedNorm(nn.BatchNorm2d):
    """BatchNorm that learns no scale. Its statistics follow quickly, as the filters move fast."""

    def __init__(self, width: int) -> None:
        super().__init__(width, momentum=0.4, affine=False)
        del self.weight
        # cuDNN takes a bias only with a weight.
        self.register_buffer("weight", torch.ones(width), persistent=False)
        self.bias = nn.Parameter(torch.zeros(width))


class FastCNN(nn.Module):
    def __init__(self, channels: int, widths: list[int], outputs: int, flip_average: bool) -> None:
        super().__init__()
        self.flip_average = flip_average
        self.whitening = Whitening(channels)
        before = [self.whitening.width, *widths]
        self.stages = nn.Sequential(*map(_stage, before, widths))
        self.head = nn.Linear(widths[-1], outputs)
        nn.init.normal_(self.head.weight, std=1 / _HEAD_SCALE)
        # Small, so that the head can share the high rate of the other layers.
        self.head_scale = _HEAD_SCALE / widths[-1]

    def forward(self, images: Tensor) -> Tensor:
        if self.training or not self.flip_average:
            return self._score(images)
        return (self._score(images) + self._score(images.flip(3))) / 2

    def _score(self, images: Tensor) -> Tensor:
        features = self.stages(self.whitening(images)).amax((2, 3))
        scores: Tensor = self.head(features * self.head_scale)
        return scores


def _stage(before: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _passing_on(before, width),
        nn.MaxPool2d(2),
        ShiftedNorm(width),
        nn.GELU(),
        _passing_on(width, width),
        ShiftedNorm(width),
        nn.GELU(),
    )


def _passing_on(before: int, width: int) -> nn.Conv2d:
    """A convolution whose first filters start as the identity."""
    layer = nn.Conv2d(before, width, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.detach()[:before])
    return layer


def _both_signs(filters: Tensor) -> Tensor:
    return torch.cat([filters, -filters])


class FastCNNModel(Model):
    names = ("fast_cnn",)
    hidden_rms = 0.05  # So a step turns each layer by the same angle, whatever came before.

    def build(self) -> nn.Module:
        spec, channels = self.metadata.model, self.metadata.shape[0]
        return FastCNN(channels, spec.hidden or [], self.metadata.outputs, bool(spec.flip_average))

    def fit_to_data(self, sample: Callable[[int], tuple[Tensor, ...]]) -> bool:
        assert isinstance(self.module, FastCNN)
        images = math.ceil(_PIXELS_FOR_WHITENING / math.prod(self.metadata.shape[1:]))
        self.module.whitening.fit(*sample(images))
        return True
