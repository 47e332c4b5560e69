"""Bare steps on one ready batch, with the worker's own layout, allocator, optimizer and DDP."""

import torch.nn.functional as F

from benchmarks.peers.setting import Setting, Trial
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.training.updater import Updater
from trainport_worker.training.wrappers import as_called


def train(setting: Setting) -> Trial:
    device, spec = setting.device, setting.spec
    hardware = CudaHardware(device.index, print) if device.type == "cuda" else Hardware()
    hardware.configure(deterministic=False)
    hardware.place(setting.model, replicated=False, as_it_is=False)
    model = as_called(setting.model, setting.metadata, spec, hardware)
    if setting.ranks > 1:
        model = hardware.distribute(model, find_unused=False)
    updater = Updater(setting.model, spec, device.type)
    images, labels = (part.to(device) for part in next(iter(setting.loader)))
    images = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    began = setting.now()
    for _ in range(spec.epochs * len(setting.loader)):
        loss = F.cross_entropy(model(images), labels)
        updater.scaler.scale(loss).backward()
        # At a real rate it would learn the batch by heart, and denormal gradients are slow.
        updater.step(lr=0.0)
    return Trial(seconds=setting.now() - began, loss=loss.item())
