"""Spares a CPU the convolutions of padding.

A network made for large images shrinks small ones to a single pixel, where a 3x3 kernel has eight
of its nine taps on zeros. For ResNet-18 on 32x32 images that is half of a step.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class SparingConv2d(nn.Conv2d):
    """An output of one pixel is a linear layer over the taps that lie on the input."""

    def forward(self, input: Tensor) -> Tensor:
        kernel, padding, stride = self.kernel_size[0], int(self.padding[0]), self.stride[0]
        if input.dim() != 4 or max(input.shape[2:]) + 2 * padding - kernel >= stride:
            return super().forward(input)
        height, width = (min(size, kernel - padding) for size in input.shape[2:])
        # Cut in channels-last order, so that the gradient comes out laid out like the weights.
        taps = self.weight.permute(0, 2, 3, 1).narrow(1, padding, height).narrow(2, padding, width)
        pixels = input.permute(0, 2, 3, 1)[:, :height, :width]
        return F.linear(pixels.flatten(1), taps.flatten(1), self.bias)[:, :, None, None]


def spare_padding(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_plain(layer):
            layer.__class__ = SparingConv2d


def _is_plain(layer: nn.Conv2d) -> bool:
    """Square, ungrouped, and padded with zeros so as to keep an image's size."""
    kernel = layer.kernel_size[0]
    return (
        kernel > 1
        and layer.kernel_size == (kernel, kernel)
        and layer.padding == (kernel // 2, kernel // 2)
        and layer.stride[0] == layer.stride[1]
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )
