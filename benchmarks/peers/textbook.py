"""The loop from the tutorials, alone or under torchrun."""

from torch.nn.parallel import DistributedDataParallel

from benchmarks.peers.setting import Setting, Trial


def train(setting: Setting) -> Trial:
    device, model = setting.device, setting.model
    if setting.ranks > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = setting.optimizer(model)
    began = setting.now()
    for epoch in range(setting.spec.epochs):
        if setting.sampler:
            setting.sampler.set_epoch(epoch)
        total = 0.0
        for images, labels in setting.loader:
            images, labels = (part.to(device, non_blocking=True) for part in (images, labels))
            optimizer.zero_grad()
            loss = setting.loss(model, images, labels)
            loss.backward()
            optimizer.step()
            total += loss.detach()
    return Trial(seconds=setting.now() - began, loss=float(total) / len(setting.loader))
