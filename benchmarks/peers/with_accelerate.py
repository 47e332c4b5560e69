"""The loop from Accelerate's quick tour."""

from accelerate import Accelerator, DataLoaderConfiguration

from benchmarks.peers.setting import Setting, Trial


def train(setting: Setting) -> Trial:
    accelerator = Accelerator(
        cpu=setting.device.type == "cpu",
        dataloader_config=DataLoaderConfiguration(non_blocking=True),
    )
    model, optimizer, loader = accelerator.prepare(
        setting.model, setting.optimizer(setting.model), setting.loader
    )
    began = setting.now()
    for _ in range(setting.spec.epochs):
        total = 0.0
        for images, labels in loader:
            optimizer.zero_grad()
            loss = setting.loss(model, images, labels)
            accelerator.backward(loss)
            optimizer.step()
            total += loss.detach()
    return Trial(seconds=setting.now() - began, loss=float(total) / len(loader))
