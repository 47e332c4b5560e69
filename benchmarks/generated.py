"""Images that a model can learn, for a machine that has no datasets and no network."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.workers import make_images


def write_fashion_mnist(raw: Path, count: int) -> None:
    """In the files that torchvision reads."""
    for seed, (part, rows) in enumerate({"train": count, "t10k": count // 6}.items()):
        images, labels = make_images(rows, seed)
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())


def write_cifar10(archive: Path, count: int) -> Path:
    """A zip of class folders."""
    images, labels = make_images(count, seed=0)
    with zipfile.ZipFile(archive, "w") as packed:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            content = io.BytesIO()
            _in_colour(image, 32).save(content, "PNG", compress_level=1)
            packed.writestr(f"{label}/{number}.png", content.getvalue())
    return archive


def write_photos(folder: Path, count: int, size: int) -> Path:
    """JPEG files named `NUMBER-LABEL.jpg`, with grain so that they take as long as photographs."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number, (image, label) in enumerate(zip(*make_images(count, seed=0), strict=True)):
        grainy = np.asarray(_in_colour(image, size)) + random.normal(0, 6, (size, size, 3))
        photo = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
        photo.save(folder / f"{number}-{label}.jpg", quality=90)
    return folder


def _in_colour(image: np.ndarray, size: int) -> Image.Image:
    channels = np.stack([image, image[:, ::-1], 255 - image], axis=-1)
    return Image.fromarray(channels).resize((size, size))
