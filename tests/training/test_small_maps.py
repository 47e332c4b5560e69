import copy
from itertools import product

import pytest
import torch
from torch import nn

from trainport_worker.models.small_maps import SparingConv2d, spare_padding


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"dilation": 2}, {"bias": False}])
def test_sparing_the_padding_changes_no_output_and_no_gradient(options):
    torch.manual_seed(0)
    for kernel, stride, height, width in product((2, 3, 7), (1, 2, 4), (1, 2, 4), (1, 3)):
        padding = kernel // 2 * options.get("dilation", 1)
        plain = nn.Conv2d(4, 6, kernel, stride, padding, dtype=torch.float64, **options)
        sparing = copy.deepcopy(plain).to(memory_format=torch.channels_last)
        spare_padding(sparing)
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
