import copy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainport_worker.models import winograd
from trainport_worker.models.cpu_convolutions import SparingConv2d, spare_multiplications


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"dilation": 2}, {"bias": False}])
def test_sparing_the_padding_changes_no_output_and_no_gradient(options):
    torch.manual_seed(0)
    for kernel, stride, height, width in product((2, 3, 7), (1, 2, 4), (1, 2, 4), (1, 3)):
        padding = kernel // 2 * options.get("dilation", 1)
        plain = nn.Conv2d(4, 6, kernel, stride, padding, dtype=torch.float64, **options)
        sparing = copy.deepcopy(plain).to(memory_format=torch.channels_last)
        spare_multiplications(sparing)
        assert isinstance(sparing, SparingConv2d) == options.keys().isdisjoint(
            {"groups", "dilation"}
        )
        images = torch.randn(5, 4, height, width, dtype=torch.float64, requires_grad=True)
        results = []
        for layer in (plain, sparing):
            output = layer(images)
            wanted = [images, *layer.parameters()]
            results.append([output, *torch.autograd.grad(output.square().sum(), wanted)])
        torch.testing.assert_close(*results)


def outputs_and_gradients(convolve, images, filters, bias, padding):
    outputs = convolve(images, filters, bias, padding=padding).relu_()
    wanted = [each for each in (images, filters, bias) if each is not None and each.requires_grad]
    return [outputs, *torch.autograd.grad(outputs.square().sum(), wanted)]


@pytest.mark.parametrize("frozen", [None, "images", "filters"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_winograd_gives_a_convolution_and_its_gradients_at_every_size(frozen, layout):
    torch.manual_seed(0)
    for height, width, padding in product((3, 6, 7, 8, 9), (4, 10, 41), (0, 1)):
        given = {"images": torch.randn(19, 3, height, width), "filters": torch.randn(5, 3, 3, 3)}
        images, filters = (
            each.double().contiguous(memory_format=layout).requires_grad_(name != frozen)
            for name, each in given.items()
        )
        bias = torch.randn(5, dtype=torch.float64, requires_grad=True) if height % 2 else None
        torch.testing.assert_close(
            outputs_and_gradients(winograd.convolve, images, filters, bias, padding),
            outputs_and_gradients(F.conv2d, images, filters, bias, padding),
        )


def test_only_training_in_fp32_that_need_not_repeat_is_rounded_by_winograd():
    torch.manual_seed(0)
    plain, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(16, 64, 8, 8)
    sparing = copy.deepcopy(plain)
    spare_multiplications(sparing)
    assert 0 < (sparing(images) - plain(images)).std() < 4e-6 * plain(images).std()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(sparing(images), plain(images))
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(sparing(images), plain(images))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(sparing.eval()(images), plain(images))
