"""Spares a CPU the multiplications of a convolution that need not be made."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainport_worker.models import winograd


class SparingConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 4 and self._gives_one_pixel(input):
            return self._as_linear(input)
        if input.dim() == 4 and self._suits_winograd(input):
            return winograd.convolve(input, self.weight, self.bias, int(self.padding[0]))
        return super().forward(input)

    def _gives_one_pixel(self, images: Tensor) -> bool:
        kernel, padding, stride = self.kernel_size[0], int(self.padding[0]), self.stride[0]
        return padding > 0 and max(images.shape[2:]) + 2 * padding - kernel < stride

    def _as_linear(self, images: Tensor) -> Tensor:
        """A network made for large images shrinks small ones to one pixel, where a 3x3 kernel has
        eight of its nine taps on zeros. For ResNet-18 on 32x32 images that is half of a step."""
        kernel, padding = self.kernel_size[0], int(self.padding[0])
        height, width = (min(size, kernel - padding) for size in images.shape[2:])
        # Cut in channels-last order, so that the gradient comes out laid out like the weights.
        taps = self.weight.permute(0, 2, 3, 1).narrow(1, padding, height).narrow(2, padding, width)
        pixels = images.permute(0, 2, 3, 1)[:, :height, :width]
        return F.linear(pixels.flatten(1), taps.flatten(1), self.bias)[:, :, None, None]

    def _suits_winograd(self, images: Tensor) -> bool:
        """It rounds in its own way, so neither a prediction nor a deterministic job gets it."""
        return (
            self.training
            and not torch.compiler.is_compiling()
            and not torch.are_deterministic_algorithms_enabled()
            and not torch.is_autocast_enabled("cpu")
            and images.dtype.itemsize >= 4
            and (self.kernel_size[0], self.stride[0]) == (3, 1)
            and winograd.pays(images, self.weight, int(self.padding[0]))
        )


def spare_multiplications(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_plain(layer):
            layer.__class__ = SparingConv2d


def _is_plain(layer: nn.Conv2d) -> bool:
    """Square, ungrouped, and either not padded or padded with zeros so as to keep the size."""
    kernel = layer.kernel_size[0]
    return (
        kernel > 1
        and layer.kernel_size == (kernel, kernel)
        and layer.padding in ((0, 0), (kernel // 2, kernel // 2))
        and layer.stride[0] == layer.stride[1]
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )
