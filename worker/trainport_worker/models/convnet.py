import torch.nn.functional as F
from torch import Tensor, nn

from trainport_worker.models.model import Model


class ConvNet(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 64, 3)
        self.conv2 = nn.Conv2d(64, 128, 3)
        self.fc1 = nn.Linear(128 * 10 * 10, 512)
        self.fc2 = nn.Linear(512, outputs)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv2(self.conv1(images).relu_()).relu_()
        # Without the pooling, `fc1` would fit only images of 14 by 14.
        features = F.adaptive_avg_pool2d(features, 10).flatten(1)
        logits: Tensor = self.fc2(self.fc1(features).relu_())
        return logits


class ConvNetModel(Model):
    names = ("convnet",)

    def build(self) -> nn.Module:
        return ConvNet(self.metadata.shape[0], self.metadata.outputs)
