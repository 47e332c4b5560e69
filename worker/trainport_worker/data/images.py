"""Uploaded images: decoded once into the cache or, if they would not fit, as they are needed."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainport.images import BadImage, decode_image
from trainport.manifest import IMAGES_FILE, INDEX_FILE
from trainport.metadata import ImageInputs, Inputs
from trainport_worker.data.context import Context
from trainport_worker.data.pixels import PixelFeed, image_inputs
from trainport_worker.data.source import Feed, Store, mapped
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset

_CACHE_VERSION = 1
_IMAGES_PER_WRITE = 256
_MAX_DECODING_THREADS = 16


class Decoder:
    """Decodes on several threads, as Pillow lets go of the GIL for it."""

    def __init__(self, data: LocalDataset, inputs: ImageInputs) -> None:
        self._data = data
        self._inputs = inputs
        self._index = pq.read_table(data.files[INDEX_FILE], columns=["path", "offset", "size"])
        threads = min(len(os.sched_getaffinity(0)), _MAX_DECODING_THREADS)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="decode")
        self._begun: dict[int, Future[np.ndarray]] = {}
        self.shape = (len(self._index), inputs.crop_size, inputs.crop_size, 1 if inputs.grey else 3)

    def begin(self, indices: Tensor) -> None:
        for row in indices.tolist():
            if row not in self._begun:
                self._begun[row] = self._threads.submit(self._decode, row)

    def take(self, indices: Tensor) -> Tensor:
        self.begin(indices)
        return torch.from_numpy(
            np.stack([self._begun.pop(row).result() for row in indices.tolist()])
        )

    def write_all(self, path: Path) -> None:
        # Not through a memory map, which would turn a full disk into SIGBUS.
        with path.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for indices in torch.arange(self.shape[0]).split(_IMAGES_PER_WRITE):
                file.write(self.take(indices).numpy().data)

    def _decode(self, row: int) -> np.ndarray:
        path, offset, length = (column[row].as_py() for column in self._index.columns)
        folder, size = self._data.folder, self._inputs.crop_size
        try:
            with (folder / path if folder else self._data.files[IMAGES_FILE]).open("rb") as file:
                file.seek(offset or 0)
                image = decode_image(file.read(length), size)
        except (BadImage, OSError) as error:
            raise JobFailure(
                "dataset_unavailable",
                f"The image {path!r} can no longer be read: {error}. Register the dataset again.",
            ) from error
        square = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(square.convert("L") if self._inputs.grey else square))


class StreamingFeed(PixelFeed):
    reads_ahead = True

    def __init__(
        self, decoder: Decoder, inputs: ImageInputs, hardware: Hardware, *, augmented: bool = False
    ) -> None:
        super().__init__(
            lambda rows: hardware.upload(decoder.take(rows)), inputs, hardware, augmented=augmented
        )
        self._decoder = decoder

    def expect(self, indices: Tensor) -> None:
        self._decoder.begin(indices)


def read_targets(data: LocalDataset, context: Context) -> pa.ChunkedArray:
    return pq.read_table(data.files[INDEX_FILE], columns=["label"])["label"]


def held_out(data: LocalDataset) -> Tensor:
    splits = pq.read_table(data.files[INDEX_FILE], columns=["split"])["split"]
    return torch.from_numpy(splits.to_numpy() == "validation")


def fit(data: LocalDataset, rows: Tensor, context: Context) -> Inputs:
    channels = 1 if data.manifest.images and data.manifest.images.grey else 3
    return image_inputs(context, mean=[0.5] * channels, std=[0.25] * channels)


def training_feed(data: LocalDataset, inputs: Inputs, context: Context) -> Feed:
    assert isinstance(inputs, ImageInputs)
    decoder, cache, hardware = Decoder(data, inputs), context.request.cache, context.hardware
    augmented = bool(context.spec.dataset.augment)
    size_bytes = int(np.prod(decoder.shape))
    room_bytes = min(cache.limit_bytes - data.manifest.size_bytes, psutil.virtual_memory().total)
    if size_bytes > room_bytes // 2:
        print(f"Decoded, the images would take {size_bytes:,} bytes, so they are streamed.")
        return StreamingFeed(decoder, inputs, hardware, augmented=augmented)
    identity = (data.manifest.files, data.manifest.fingerprint, decoder.shape, _CACHE_VERSION)
    key = f"decoded-{hashlib.sha256(repr(identity).encode()).hexdigest()}"
    pixels = Store(mapped(cache.obtain(key, size_bytes, decoder.write_all)), hardware)
    return PixelFeed(pixels.take, inputs, hardware, augmented=augmented)


def prediction_feed(data: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
    assert isinstance(inputs, ImageInputs)
    return StreamingFeed(Decoder(data, inputs), inputs, hardware)
