"""The tutorials' loop with no loader: all images are one normalised tensor on the device."""

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peers.setting import Setting, Trial


def train(setting: Setting) -> Trial:
    spec, model = setting.spec, setting.model
    if setting.ranks > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = setting.optimizer(model)
    # Each rank keeps its own part of them, augmented just this once.
    batches = zip(*setting.loader, strict=True)
    images, labels = (torch.cat(parts).to(setting.device) for parts in batches)
    images = images.permute(0, 2, 3, 1).contiguous()
    began = setting.now()
    for _ in range(spec.epochs):
        total = 0.0
        order = torch.randperm(len(labels), device=setting.device)
        for rows in order.split(spec.batch_size // setting.ranks):
            optimizer.zero_grad()
            batch = images.index_select(0, rows).permute(0, 3, 1, 2)
            loss = setting.loss(model, batch, labels[rows])
            loss.backward()
            optimizer.step()
            total += loss.detach()
    return Trial(seconds=setting.now() - began, loss=float(total) / len(setting.loader))
