"""The model, data and optimizer of one of our jobs, made the way that the tutorials make them."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate
from torchvision import transforms

from benchmarks.machine import core_count
from tests.support.in_process import build_model
from trainport.metadata import ImageInputs, ModelMetadata
from trainport.spec import ResolvedSpec

MAX_LOADER_PROCESSES = 8


class TrialRequest(BaseModel):
    metadata: ModelMetadata
    spec: ResolvedSpec
    images: Path
    """An `.npz` of `pixels` and `labels`."""


class Trial(BaseModel):
    seconds: float
    loss: float
    """The mean over the last epoch."""


class Images(Dataset[tuple[Tensor, int]]):
    """As torchvision's own datasets: decoded in memory, and transformed one at a time."""

    def __init__(self, path: Path, inputs: ImageInputs, *, augment: bool) -> None:
        with np.load(path) as arrays:
            self.pixels, self.labels = arrays["pixels"], arrays["labels"].tolist()
        steps = [transforms.ToTensor()]
        if augment:
            shift = transforms.RandomCrop(inputs.size, inputs.size // 8, padding_mode="reflect")
            steps = [shift, transforms.RandomHorizontalFlip(), *steps]
        self.transform = transforms.Compose(steps)
        self.normalize = transforms.Normalize(inputs.mean, inputs.std, inplace=True)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]

    def collate(self, samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
        """To normalise each image, as tutorials do, would slow the peers and flatter us."""
        images, labels = default_collate(samples)
        return self.normalize(images), labels


class Setting:
    def __init__(self, request: TrialRequest, device: torch.device, ranks: int) -> None:
        self.metadata, self.spec, self.device, self.ranks = (
            request.metadata,
            request.spec,
            device,
            ranks,
        )
        self._on_gpu = on_gpu = device.type == "cuda"
        self.model = build_model(request.metadata).to(device, memory_format=torch.channels_last)
        assert isinstance(request.metadata.inputs, ImageInputs)
        images = Images(
            request.images, request.metadata.inputs, augment=bool(self.spec.dataset.augment)
        )
        self.sampler = DistributedSampler(images) if ranks > 1 else None
        # Beside a GPU, loader processes have cores to themselves. On a CPU they take the model's.
        processes = min(MAX_LOADER_PROCESSES, core_count() // ranks - 1) if on_gpu else 0
        self.loader = DataLoader(
            images,
            self.spec.batch_size // ranks,
            shuffle=self.sampler is None,
            sampler=self.sampler,
            collate_fn=images.collate,
            num_workers=max(0, processes),
            persistent_workers=processes > 0,
            pin_memory=on_gpu,
        )
        if processes > 0:
            list(self.loader)  # So that they have started before the clock does.

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        spec = self.spec.optimizer
        assert spec.name == "sgd"
        return torch.optim.SGD(
            model.parameters(),
            spec.lr,
            spec.momentum or 0,
            weight_decay=spec.weight_decay,
            fused=True,
        )

    def loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        if self._on_gpu and self.spec.precision == "bf16":
            with torch.autocast("cuda", torch.bfloat16):
                return F.cross_entropy(model(images), labels)
        return F.cross_entropy(model(images), labels)

    def now(self) -> float:
        """Once the device has done all that it was given."""
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
