"""A 3x3 convolution by Winograd's F(4x4, 3x3), after Lavin and Gray, 2016.

A tile of 6x6 inputs gives 4x4 outputs in 36 multiplications for each pair of channels, in place of
144. cuDNN does this by itself; on a CPU, oneDNN does not. In fp32 it is off by about 2e-6 of the
outputs' size. Inside, images are [N, H, W, C], and a transformed tensor is [36, tiles, channels].
"""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_OUT, _IN = 4, 6
_POINTS = _IN * _IN
# With fewer channels or tiles, or more of them over the edge, the transforms eat up the gain.
_LEAST_CHANNELS = 64
_LEAST_TILES = 64
_LEAST_FILL = 0.75
# So many at a time stay in a core's cache from one transform to the next.
_TILES_PER_THREAD = 128


def pays(images: Tensor, filters: Tensor, padding: int) -> bool:
    height, width = (size + 2 * padding - 2 for size in images.shape[2:])
    tiles = math.ceil(height / _OUT) * math.ceil(width / _OUT)
    return (
        min(filters.shape[:2]) >= _LEAST_CHANNELS
        and len(images) * tiles >= _LEAST_TILES
        and height * width >= _LEAST_FILL * tiles * _OUT**2
    )


def convolve(images: Tensor, filters: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """As `F.conv2d`. Like that, it keeps only its arguments for the backward pass."""
    outputs: Tensor = _Convolution.apply(images, filters, bias, padding)
    return outputs


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, filters: Tensor, bias: Tensor | None, padding: int
    ) -> Tensor:
        ctx.save_for_backward(images, filters)
        ctx.padding = padding
        matrices, weights = _matrices(images.dtype), _transformed(filters)
        height, width = (size + 2 * padding - 2 for size in images.shape[2:])
        outputs = _channels_last(images, len(filters), height, width)
        for part, result in _parts(images, outputs):
            tiles = _input_tiles(_padded(part, padding))
            products = torch.bmm(_apply(matrices.inputs, tiles), weights)
            filled = _whole_tiles_for(result)
            target = _output_tiles(filled)
            sums = (matrices.outputs @ products.flatten(1)).view(target.shape)
            if bias is None:
                target.copy_(sums)
            else:
                torch.add(sums, bias, out=target)
            if filled is not result:
                result.copy_(filled[:, :height, :width])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, filters), padding = ctx.saved_tensors, ctx.padding
        wants_images, wants_filters, wants_bias, _ = ctx.needs_input_grad
        matrices, weights = _matrices(images.dtype), _transformed(filters)
        of_images, of_weights = _channels_last(images, *images.shape[1:]), torch.zeros_like(weights)
        for part, of_part, of_result in _parts(images, of_images, gradient):
            padded = _padded(part, padding)
            of_products = _apply(matrices.outputs.T, _output_tiles(_pad(of_result, 0, border=0)))
            if wants_filters:
                of_weights.baddbmm_(_apply(matrices.inputs, _input_tiles(padded)).mT, of_products)
            if wants_images:
                of_tiles = matrices.inputs.T @ torch.bmm(of_products, weights.mT).flatten(1)
                of_padded = _overlapped(of_tiles, like=padded)[:, padding:, padding:]
                of_part.copy_(of_padded[:, : part.shape[1], : part.shape[2]])
        of_taps = (matrices.filters.T @ of_weights.flatten(1)).view(3, 3, *weights.shape[1:])
        return (
            of_images if wants_images else None,
            torch.empty_like(filters).copy_(of_taps.permute(3, 2, 0, 1)) if wants_filters else None,
            gradient.sum((0, 2, 3)) if wants_bias else None,
            None,
        )


class _Matrices(NamedTuple):
    inputs: Tensor
    filters: Tensor
    outputs: Tensor


@cache
def _matrices(dtype: torch.dtype) -> _Matrices:
    """Each transforms a flattened tile along both its axes, as one matrix product."""
    inputs = [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
    filters = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
    outputs = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
    b, g, a = (torch.tensor(rows, dtype=dtype) for rows in (inputs, filters, outputs))
    return _Matrices(torch.kron(b, b), torch.kron(g, g) / 24**2, torch.kron(a, a))


def _apply(matrix: Tensor, tiles: Tensor) -> Tensor:
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(_POINTS, -1, tiles.shape[-1])


def _transformed(filters: Tensor) -> Tensor:
    return _apply(_matrices(filters.dtype).filters, filters.permute(2, 3, 1, 0))


def _channels_last(images: Tensor, *sizes: int) -> Tensor:
    return torch.empty(len(images), *sizes, dtype=images.dtype, memory_format=torch.channels_last)


def _parts(*batches: Tensor) -> "zip[tuple[Tensor, ...]]":
    """The same few images of each batch at a time, with their channels last."""
    tiles = batches[0].shape[2] * batches[0].shape[3] / _OUT**2
    count = math.ceil(_TILES_PER_THREAD * torch.get_num_threads() / tiles)
    return zip(*(batch.permute(0, 2, 3, 1).split(count) for batch in batches), strict=True)


def _padded(images: Tensor, padding: int) -> Tensor:
    return _pad(images, padding, border=_IN - _OUT)


def _pad(images: Tensor, padding: int, *, border: int) -> Tensor:
    """With zeros all round, and more of them below and to the right, up to whole tiles."""
    below, right = (padding + (border - size - 2 * padding) % _OUT for size in images.shape[1:3])
    return F.pad(images, (0, 0, padding, right, padding, below)) if below or right else images


def _whole_tiles_for(result: Tensor) -> Tensor:
    count, height, width, channels = result.shape
    if height % _OUT == width % _OUT == 0:
        return result
    return result.new_empty(count, height + -height % _OUT, width + -width % _OUT, channels)


def _input_tiles(images: Tensor) -> Tensor:
    return images.unfold(1, _IN, _OUT).unfold(2, _IN, _OUT).permute(4, 5, 0, 1, 2, 3)


def _output_tiles(images: Tensor) -> Tensor:
    return images.unfold(1, _OUT, _OUT).unfold(2, _OUT, _OUT).permute(4, 5, 0, 1, 2, 3)


def _overlapped(tiles: Tensor, like: Tensor) -> Tensor:
    """The sum of input tiles, each in its place. No single addition writes a pixel twice."""
    total = like.new_zeros(like.shape)
    places = _input_tiles(total)
    for corner in product((slice(_OUT), slice(_OUT, _IN)), repeat=2):
        places[corner].add_(tiles.view(places.shape)[corner])
    return total
