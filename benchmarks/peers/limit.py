"""Bare steps on one ready batch, with the worker's own layout, allocator, optimizer and DDP."""

import torch
import torch.nn.functional as F

from benchmarks.peers.setting import Setting, Trial
from trainport_worker.models.cpu_convolutions import spare_multiplications
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.runtime.precision import in_precision
from trainport_worker.strategies.ddp import distribute


def train(setting: Setting) -> Trial:
    device, spec, plain = setting.device, setting.spec, setting.model
    hardware = CudaHardware(device.index, print) if device.type == "cuda" else Hardware()
    hardware.configure(deterministic=False, tf32=spec.precision == "tf32")
    if device.type == "cpu":
        spare_multiplications(plain)
    model = in_precision(plain, spec.precision, device)
    if setting.ranks > 1:
        model = distribute(model, find_unused=False)
    # At a real rate it would learn the batch by heart, and denormal gradients are slow.
    optimizer = torch.optim.SGD(plain.parameters(), 0.0, spec.optimizer.momentum or 0, fused=True)
    images, labels = (part.to(device) for part in next(iter(setting.loader)))
    images = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    began = setting.now()
    for _ in range(spec.epochs * len(setting.loader)):
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return Trial(seconds=setting.now() - began, loss=loss.item())
