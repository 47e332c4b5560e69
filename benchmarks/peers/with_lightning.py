"""A LightningModule under a `barebones` Trainer: no logger, progress bar or checkpoints."""

import lightning
import torch
from torch import Tensor

from benchmarks.peers.setting import Setting, Trial


class Classifier(lightning.LightningModule):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting, self.model = setting, setting.model

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.setting.optimizer(self.model)

    def on_train_start(self) -> None:
        self.began = self.setting.now()

    def on_train_epoch_start(self) -> None:
        self.total = 0.0

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.setting.loss(self.model, *batch)
        self.total += loss.detach()
        return loss

    def on_train_end(self) -> None:
        self.seconds = self.setting.now() - self.began


def train(setting: Setting) -> Trial:
    module = Classifier(setting)
    trainer = lightning.Trainer(
        accelerator=setting.device.type, devices=1, max_epochs=setting.spec.epochs, barebones=True
    )
    trainer.fit(module, setting.loader)
    return Trial(seconds=module.seconds, loss=float(module.total) / len(setting.loader))
