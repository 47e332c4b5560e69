import torch.nn.functional as F
from torch import Tensor, nn

from trainport_worker.models.model import Model

_LARGEST_GRID = 8


class SmallCNN(nn.Module):
    def __init__(self, channels: int, image_size: int, outputs: int) -> None:
        super().__init__()
        self.grid = min(image_size // 4, _LARGEST_GRID)
        self.conv1 = nn.Conv2d(channels, 32, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(64)
        self.fc1 = nn.Linear(64 * self.grid**2, 128)
        self.fc2 = nn.Linear(128, outputs)

    def forward(self, images: Tensor) -> Tensor:
        # Max pooling commutes with ReLU, and going first leaves it a quarter of the values.
        features = F.max_pool2d(self.bn1(self.conv1(images)), 2).relu()
        features = F.max_pool2d(self.bn2(self.conv2(features)), 2).relu()
        if features.shape[-1] > self.grid:
            features = F.adaptive_avg_pool2d(features, self.grid)
        logits: Tensor = self.fc2(self.fc1(features.flatten(1)).relu())
        return logits


class SmallCNNModel(Model):
    names = ("small_cnn",)

    def build(self) -> nn.Module:
        channels, image_size, _ = self.metadata.shape
        return SmallCNN(channels, image_size, self.metadata.outputs)
