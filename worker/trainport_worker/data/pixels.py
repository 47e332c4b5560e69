"""From stored bytes to a model's input, a whole micro-batch at a time."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor
from torchvision.models import get_model_weights

from trainport.catalogue import (
    INCEPTION_MODELS,
    TORCHVISION_MODELS,
    UNMIRRORED_SETS,
    USUAL_IMAGE_SIZE,
)
from trainport.metadata import ImageInputs
from trainport.spec import ResolvedSpec
from trainport_worker.data.dataset import Feed
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware


@dataclass(frozen=True)
class Augmentation:
    shift_share: float = 1 / 8
    mirror: bool = True
    alternates: bool = False
    """Each image is mirrored in every other epoch, so that two epochs show both its sides."""

    @classmethod
    def of(cls, spec: ResolvedSpec) -> Self | None:
        if not spec.dataset.augment:
            return None
        mirror = spec.dataset.name not in UNMIRRORED_SETS
        # A run of a few epochs has no time to learn from large shifts.
        is_brief = spec.model.name == "fast_cnn"
        return cls(1 / 16, mirror, alternates=True) if is_brief else cls(mirror=mirror)


class Normalizer:
    def __init__(self, inputs: ImageInputs, device: torch.device) -> None:
        self._inputs = inputs
        mean, std = torch.tensor(inputs.mean), torch.tensor(inputs.std)
        # Repeated along a whole image, since a short last axis does not vectorise.
        self._scale = (1 / (255 * std)).repeat(inputs.size**2).to(device)
        self._shift = (-mean / std).repeat(inputs.size**2).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Bytes as [N, H, W, C] become floats as [N, C, H, W], laid out channels-last."""
        size, channels = self._inputs.size, self._inputs.channels
        images = pixels.float()
        if images.shape[3] > channels:
            images = images.mean(3, keepdim=True)
        if images.shape[1] != size:
            images = F.interpolate(
                images.permute(0, 3, 1, 2), size, mode=self._inputs.interpolation, antialias=True
            )
            images = images.permute(0, 2, 3, 1)
        flat = images.expand(-1, -1, -1, channels).reshape(-1, size * size * channels)
        flat = flat.mul_(self._scale).add_(self._shift)
        return flat.view(-1, size, size, channels).permute(0, 3, 1, 2)


def augment(pixels: Tensor, how: Augmentation, turns: Tensor | None = None) -> Tensor:
    """Shift each image, reflecting its edges, and mirror half: those with odd `turns`, or any."""
    count, size, _, channels = pixels.shape
    device, reach = pixels.device, max(1, int(size * how.shift_share))
    shifts = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    shifted = (torch.arange(size, device=device) + shifts).abs()
    lines, columns = (size - 1) - (size - 1 - shifted).abs()
    if how.mirror:
        chosen = torch.rand(count, device=device) < 0.5 if turns is None else turns % 2 == 1
        columns = torch.where(chosen.unsqueeze(1), columns.flip(1), columns)
    lines = lines + size * torch.arange(count, device=device).unsqueeze(1)
    sources = (size * lines.unsqueeze(2) + columns.unsqueeze(1)).flatten()
    return pixels.reshape(-1, channels).index_select(0, sources).view(pixels.shape)


class PixelFeed(Feed):
    """Images as bytes of shape [N, H, W, C], which `take_pixels` puts on the device."""

    def __init__(
        self,
        take_pixels: Callable[[Tensor], Tensor],
        inputs: ImageInputs,
        hardware: Hardware,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._take_pixels = take_pixels
        self._normalize = Normalizer(inputs, hardware.device)
        self._hardware = hardware
        self._augmentation = augmentation

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        pixels = self._take_pixels(indices)
        if training and (how := self._augmentation):
            turns = self._hardware.upload(indices + self.epoch) if how.alternates else None
            pixels = augment(pixels, how, turns)
        return (self._normalize(pixels),)


def image_inputs(
    context: Context, mean: list[float], std: list[float], *, stored_size: int | None = None
) -> ImageInputs:
    """`mean` and `std`, with one value for grey data, count unless trained weights have others."""
    if inherited := context.inherited(ImageInputs):
        return inherited
    model, size = context.spec.model, context.spec.dataset.image_size
    grey = len(mean) == 1
    if model.name == "timm":
        return _timm_inputs(context, grey=grey, stored_size=stored_size)
    if model.name == "huggingface":
        usual_size, mean, std = _hub_settings(context.repository)
        size = size or usual_size
    elif model.weights not in (None, "none"):
        mean, std = _imagenet_normalisation(model.name)
    if len(mean) == 1 and (model.name in TORCHVISION_MODELS or model.repo):
        mean, std = mean * 3, std * 3
    assert size is not None
    inputs = ImageInputs(
        channels=len(mean),
        size=size,
        crop_size=stored_size or size,
        fit=context.spec.dataset.fit or "crop",
        mean=mean,
        std=std,
        grey=grey,
    )
    # A job of release 0.1.0 has no `fit`, and resumes with the pixels that it began with.
    if model.name == "huggingface" and context.spec.dataset.fit:
        return inputs.model_copy(update=_hub_resizing(context.repository))
    return inputs


def _hub_resizing(folder: Path) -> dict[str, object]:
    settings = json.loads((folder / "preprocessor_config.json").read_bytes())
    share = settings.get("crop_pct") or 1
    if settings.get("do_center_crop") and settings.get("crop_size") and settings.get("size"):
        share = _side(settings["crop_size"]) / _side(settings["size"])
    is_bicubic = settings.get("resample") == Resampling.BICUBIC
    return {"crop_share": min(1, share), "interpolation": "bicubic" if is_bicubic else "bilinear"}


def _side(size: int | dict[str, int]) -> int:
    return (size.get("height") or size["shortest_edge"]) if isinstance(size, dict) else size


def _timm_inputs(context: Context, *, grey: bool, stored_size: int | None) -> ImageInputs:
    asked, config = context.spec.dataset, hub.read_config(context.repository)
    with hub.explained("read the preprocessing in the repository's config.json"):
        settings = config.get("pretrained_cfg", config)
        channels, height, width = settings["input_size"]
        size = asked.image_size or max(height, width)
        if settings.get("fixed_input_size") and (height, width) != (size, size):
            fix = "Remove dataset.image_size" if height == width else "Choose a model for squares"
            message = f"{context.spec.model.repo} takes only images of {width} by {height}. {fix}."
            raise JobFailure("invalid_model", message)
        fit = asked.fit or ("stretch" if settings.get("crop_mode") == "squash" else "crop")
        return ImageInputs(
            channels=channels,
            size=size,
            crop_size=stored_size or size,
            fit=fit,
            # A built-in set is scaled whole, and rows to predict for must be too.
            crop_share=1 if stored_size else min(1, settings.get("crop_pct") or 1),
            interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
            mean=settings["mean"],
            std=settings["std"],
            grey=grey or channels == 1,
        )


def _hub_settings(folder: Path) -> tuple[int, list[float], list[float]]:
    """The size, the mean and the standard deviation that the model was trained with."""
    with hub.explained("read the repository's preprocessor_config.json. Is it a model for images?"):
        settings = json.loads((folder / "preprocessor_config.json").read_bytes())
        size = _side(settings.get("crop_size") or settings.get("size") or USUAL_IMAGE_SIZE)
    if not settings.get("do_normalize", True):
        return size, [0.0] * 3, [1.0] * 3
    return size, settings.get("image_mean", [0.5] * 3), settings.get("image_std", [0.5] * 3)


def _imagenet_normalisation(name: str) -> tuple[list[float], list[float]]:
    if name in INCEPTION_MODELS:
        # What torchvision's `transform_input` makes of the usual values.
        return [0.5] * 3, [0.5] * 3
    transforms = get_model_weights(name)["DEFAULT"].transforms()
    return transforms.mean, transforms.std
