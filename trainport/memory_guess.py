"""Tells from its spec alone whether a job's memory is worth any thought."""

import math
from itertools import pairwise

from trainport.catalogue import TORCHVISION_MODELS
from trainport.script_spec import AnyResolved
from trainport.spec import ResolvedSpec

UNKNOWN_BYTES = 2**62
"""For a job that may be of any size, and so waits for its estimate wherever it would start."""
LIKELY_SMALL = 1
"""For a user's own model, which is estimated only if it has to wait anyway."""
_NEGLIGIBLE_BYTES = 2**30
_BYTES_PER_PARAMETER = 16
_BYTES_PER_PIXEL = 2000  # About what a ResNet-50 keeps for its backward pass.
# The others have at most 150 million.
_LARGE_MODELS = {"convnext_large": 2e8, "regnet_y_128gf": 6.5e8, "vit_h_14": 6.4e8}
_LARGE_MODELS |= dict.fromkeys(["vit_l_16", "vit_l_32"], 3.1e8)


def guess(spec: AnyResolved) -> int | None:
    """About the most that it may take; None if that is negligible."""
    if not isinstance(spec, ResolvedSpec):
        return None
    model, dataset = spec.model, spec.dataset
    if model.repo:
        return UNKNOWN_BYTES
    if model.name == "custom":
        return LIKELY_SMALL
    pixels = (dataset.image_size or 0) ** 2
    features = dataset.features if isinstance(dataset.features, int) else 0
    widths = [max(features, pixels), *(model.hidden or ())]
    parameters = _LARGE_MODELS.get(model.name) or sum(map(math.prod, pairwise(widths)))
    is_deep = model.name in TORCHVISION_MODELS
    row_bytes = pixels * _BYTES_PER_PIXEL * is_deep + 8 * sum(widths)
    rows = spec.micro_batch_size or spec.batch_size
    return rounded(parameters * _BYTES_PER_PARAMETER + rows * row_bytes)


def rounded(size_bytes: float) -> int | None:
    """Up to a power of two, so that like jobs share a lane. None if it fits any device."""
    if size_bytes <= _NEGLIGIBLE_BYTES:
        return None
    return min(UNKNOWN_BYTES, 1 << int(size_bytes).bit_length())


def may_be_large(spec: AnyResolved) -> bool:
    return guess(spec) not in (None, LIKELY_SMALL)
