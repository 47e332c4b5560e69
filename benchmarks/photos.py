"""A user's code for `loader`. Our job is sent this file, and the plain loop imports it."""

from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

CROP = 224
CLASSES = 10
_STRIDE = 16


class Photos:
    def __init__(self, folder: str, rows: int) -> None:
        self.files, self.rows = sorted(Path(folder).iterdir()), rows
        self.classes = list(range(CLASSES))
        self.transform = transforms.Compose(
            [transforms.RandomCrop(CROP), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file = self.files[index % len(self.files)]
        with Image.open(file) as image:
            return self.transform(image), int(file.stem.partition("-")[2])


class Glance(nn.Module):
    """It looks at so few pixels that loading is the limit."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(3 * (CROP // _STRIDE) ** 2, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(images[:, :, ::_STRIDE, ::_STRIDE].flatten(1))
