"""Small datasets and model cards."""

import io

import numpy as np
from PIL import Image

TABLE = b"id,size,colour,label\n" + b"".join(
    b"%d,%.1f,%s,%s\n"
    % (row + 1, row % 7 + 0.5, (b"red", b"blue")[row % 2], b"ab"[row % 3 % 2 :][:1])
    for row in range(60)
)


def png(shade=0):
    content = io.BytesIO()
    Image.new("RGB", (12, 10), (shade, 0, 0)).save(content, "PNG")
    return content.getvalue()


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def write_photos(folder):
    for shade, name in enumerate(["cat/1", "cat/2", "dog/1", "dog/2"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.png").write_bytes(png(shade))
    return folder


def metadata(inputs, classes=("a", "b"), model="mlp", **fields):
    task = "classification" if classes else "regression"
    return {
        "model": model,
        "task": task,
        "outputs": 2,
        "classes": classes,
        "inputs": inputs,
    } | fields


TABLE_METADATA = metadata(
    {"kind": "table", "features": [{"type": "category", "name": "zone", "values": ["EU", "NA"]}]},
    columns={"size": "number", "zone": "category"},
)
TEXT_METADATA = metadata(
    {"kind": "ngrams", "column": "review", "token_pattern": "", "vocabulary": [], "idf": []},
    columns={"review": "text"},
)
ARRAY_METADATA = metadata({"kind": "arrays", "shape": [2]}, classes=None)
IMAGE_METADATA = metadata(
    {"kind": "images", "channels": 3, "size": 8, "crop_size": 8, "mean": [], "std": []}
)
