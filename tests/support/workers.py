"""What the tests' workers are given, so that they need no network and can be looked into."""

import os
import struct
from pathlib import Path

import numpy as np

# Nothing listens on this port, so a download fails at once and never leaves the machine.
_NO_PROXY_THERE = "http://127.0.0.1:1"
WORKER_ENV = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parent / "spy"), os.environ.get("PYTHONPATH")])
    ),
    "http_proxy": _NO_PROXY_THERE,
    "https_proxy": _NO_PROXY_THERE,
    "no_proxy": "",
    "HF_HUB_OFFLINE": "1",
}


def make_images(count, seed):
    """Noisy 28 by 28 images in which the height of a bright band gives the class."""
    random = np.random.default_rng(seed)
    labels = random.permutation(count) % 10
    images = random.integers(0, 128, (count, 28, 28))
    for image, label in zip(images, labels, strict=True):
        image[4 + 2 * label : 6 + 2 * label] += 127
    return images.astype(np.uint8), labels.astype(np.uint8)


TRAIN_IMAGES, TEST_IMAGES = make_images(200, seed=1), make_images(50, seed=2)


def write_fashion_mnist(root):
    """A small stand-in, in the files that torchvision reads."""
    raw = Path(root) / "FashionMNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for part, (images, labels) in {"train": TRAIN_IMAGES, "t10k": TEST_IMAGES}.items():
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())
    return root
