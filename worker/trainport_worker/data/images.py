"""Uploaded images: decoded once into the cache or, if they would not fit, as they are needed."""

import hashlib
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trainport.images import BadImage, decode_image
from trainport.manifest import IMAGES_FILE, INDEX_FILE, TABLE_FILE
from trainport.metadata import ImageInputs, Inputs, Label
from trainport_worker.data.dataset import Feed, ReadAhead, Store, mapped
from trainport_worker.data.pixels import Augmentation, PixelFeed, image_inputs
from trainport_worker.data.uploads import Upload
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset

_CACHE_VERSION = 1
_IMAGES_PER_WRITE = 256
_MAX_DECODING_THREADS = 16
_MICRO_BATCHES_AHEAD = 4


class ImageFiles:
    """An upload's encoded images, in one file or in the folder that is read in place."""

    def __init__(self, upload: LocalDataset) -> None:
        self._upload = upload
        self._index = pq.read_table(upload.files[INDEX_FILE], columns=["path", "offset", "size"])

    def __len__(self) -> int:
        return len(self._index)

    def read(self, row: int) -> bytes:
        path, offset, length = (column[row].as_py() for column in self._index.columns)
        folder = self._upload.folder
        source: Path = folder / path if folder else self._upload.files[IMAGES_FILE]
        with self.blaming(row), source.open("rb") as file:
            file.seek(offset or 0)
            return file.read(length)

    @contextmanager
    def blaming(self, row: int) -> Iterator[None]:
        try:
            yield
        except (BadImage, OSError) as error:
            path = self._index["path"][row].as_py()
            if self._upload.manifest.images is None:  # A few to predict for come unopened.
                message = f"{path!r} cannot be read: {error}. Replace or remove it."
                raise JobFailure("invalid_input", message) from error
            raise JobFailure(
                "dataset_unavailable",
                f"The image {path!r} can no longer be read: {error}. Register the dataset again.",
            ) from error


class Decoder:
    """Decodes on several threads, as Pillow lets go of the GIL for it."""

    def __init__(self, upload: LocalDataset, inputs: ImageInputs) -> None:
        self._files = ImageFiles(upload)
        self._inputs = inputs
        threads = min(len(os.sched_getaffinity(0)), _MAX_DECODING_THREADS)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="decode")
        self.shape = (len(self._files), inputs.crop_size, inputs.crop_size, 1 if inputs.grey else 3)
        ignored = {"channels", "size", "std"} | ({"mean"} if inputs.fit != "pad" else set())
        self.recipe = inputs.model_dump(exclude=ignored)
        """All that the decoded pixels depend on."""

    def begin(self, rows: list[int]) -> Iterator[np.ndarray]:
        return self._threads.map(self._decode, rows)

    def write_all(self, path: Path) -> None:
        # Not through a memory map, which would turn a full disk into SIGBUS.
        with path.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for indices in torch.arange(self.shape[0]).split(_IMAGES_PER_WRITE):
                file.write(np.stack(list(self.begin(indices.tolist()))).data)

    def _decode(self, row: int) -> np.ndarray:
        size = math.ceil(self._inputs.crop_size / self._inputs.crop_share)
        with self._files.blaming(row):
            image = decode_image(self._files.read(row), size, self._inputs.levels)
        square = _square(image, self._inputs)
        return np.atleast_3d(np.asarray(square.convert("L") if self._inputs.grey else square))


def _square(image: Image.Image, inputs: ImageInputs) -> Image.Image:
    side, method = inputs.crop_size, Image.Resampling[inputs.interpolation.upper()]
    if inputs.fit == "stretch":
        return image.resize((side, side), method)
    if inputs.fit == "crop":
        margin = (1 - inputs.crop_share) / 2
        return ImageOps.fit(image, (side, side), method, bleed=margin)
    # Not `ImageOps.pad`, which fails on a strip that would be thinner than a pixel.
    width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
    colour = tuple(round(255 * mean) for mean in (inputs.mean * 3)[:3])
    square = Image.new("RGB", (side, side), colour)
    square.paste(image.resize((width, height), method), ((side - width) // 2, (side - height) // 2))
    return square


class StreamingFeed(PixelFeed):
    def __init__(
        self,
        decoder: Decoder,
        inputs: ImageInputs,
        hardware: Hardware,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(self._take_decoded, inputs, hardware, augmentation)
        self._ahead = {
            training: ReadAhead(decoder.begin, _MICRO_BATCHES_AHEAD) for training in (True, False)
        }
        self._is_training = False

    def prefetch(self, upcoming: Iterator[Tensor], *, training: bool) -> None:
        self._ahead[training].plan(upcoming)

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        self._is_training = training
        return super().take(indices, training=training)

    def _take_decoded(self, indices: Tensor) -> Tensor:
        images = list(self._ahead[self._is_training].take(indices))
        return self._hardware.upload(torch.from_numpy(np.stack(images)))


class Images(Upload):
    names = ("images",)

    def read_targets(self, upload: LocalDataset) -> pa.ChunkedArray:
        if not (target := self.spec.dataset.target):
            return _index_column(upload, "label")
        with pq.ParquetFile(upload.files[TABLE_FILE]) as file:
            return file.read([target])[target]

    def _encoded_targets(
        self, upload: LocalDataset, classes: list[Label] | None
    ) -> tuple[Tensor, Tensor]:
        targets, labelled = super()._encoded_targets(upload, classes)
        # An empty cell says that an image has no labels, and a missing row says nothing.
        if self._has_several_labels:
            with pq.ParquetFile(upload.files[TABLE_FILE]) as file:
                filled = [column.is_valid().to_numpy() for column in file.read().columns]
            labelled = torch.from_numpy(np.any(filled, axis=0))
        return targets, labelled

    def held_out(self, upload: LocalDataset) -> Tensor:
        return torch.from_numpy(_index_column(upload, "split").to_numpy() == "validation")

    def size_bytes(self, upload: LocalDataset) -> int:
        return int(_index_column(upload, "size").to_numpy().sum())

    def fit(self, upload: LocalDataset, rows: Tensor) -> Inputs:
        facts = upload.manifest.images
        assert facts is not None
        channels = 1 if facts.grey else 3
        inputs = image_inputs(self.context, mean=[0.5] * channels, std=[0.25] * channels)
        if inputs.levels and facts.levels and inputs.levels != facts.levels:
            self.context.warn(
                "other_levels",
                f"These images have {facts.levels} as black and white, but are read with "
                f"{inputs.levels}, as in the job of init_from. Scale them to that, or train "
                "without init_from.",
            )
        return inputs.model_copy(update={"levels": inputs.levels or facts.levels})

    def training_feed(self, upload: LocalDataset, inputs: Inputs) -> Feed:
        assert isinstance(inputs, ImageInputs)
        manifest, cache, hardware = (
            upload.manifest,
            self.context.request.cache,
            self.context.hardware,
        )
        decoder, augmentation = Decoder(upload, inputs), Augmentation.of(self.spec)
        size_bytes = int(np.prod(decoder.shape))
        room_bytes = min(cache.limit_bytes - manifest.size_bytes, psutil.virtual_memory().total)
        if size_bytes > room_bytes // 2:
            print(f"Decoded, the images would take {size_bytes:,} bytes, so they are streamed.")
            return StreamingFeed(decoder, inputs, hardware, augmentation)
        identity = manifest.files, manifest.fingerprint, decoder.recipe, _CACHE_VERSION
        key = f"decoded-{hashlib.sha256(repr(identity).encode()).hexdigest()}"
        pixels = Store(mapped(cache.obtain(key, size_bytes, decoder.write_all)), hardware)
        return PixelFeed(pixels.take, inputs, hardware, augmentation)

    @staticmethod
    def prediction_feed(upload: LocalDataset, inputs: Inputs, hardware: Hardware) -> Feed:
        assert isinstance(inputs, ImageInputs)
        return StreamingFeed(Decoder(upload, inputs), inputs, hardware)

    def hash_rows(self, upload: LocalDataset) -> np.ndarray:
        files = ImageFiles(upload)
        return np.fromiter((hash(files.read(row)) for row in range(len(files))), np.int64)


def _index_column(upload: LocalDataset, name: str) -> pa.ChunkedArray:
    return pq.read_table(upload.files[INDEX_FILE], columns=[name])[name]
