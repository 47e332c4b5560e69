"""Checks every image of an archive or folder, and stores them with an index."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median_low

import pyarrow as pa
import pyarrow.parquet as pq

from trainport.images import BadImage, ImageHeader, decode_image, read_header
from trainport.manifest import IMAGES_FILE, INDEX_FILE, ImageFacts, Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.image_layout import Placed, check_classes, natural_order, place_images
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.limits import MAX_IMAGE_BYTES
from trainport_service.ingest.members import Member

_INDEX_SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "label": pa.string(),
        "split": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
)
# A JPEG decoded at an eighth of its size still has every byte read.
_CHECK_SIZE = 32


def store_images(members: list[Member], intake: Intake, *, in_place: bool = False) -> Manifest:
    if intake.predicting:
        placed = [Placed(member, None, "train") for member in members]
    else:
        placed = place_images(members, intake)
        check_classes(placed)
    kept: list[Placed] = []
    headers: list[ImageHeader] = []
    offsets: list[int | None] = []
    sizes: list[int] = []
    with ExitStack() as stack:
        pack = None if in_place else stack.enter_context((intake.stored / IMAGES_FILE).open("wb"))
        for image, data in _whole_images(placed, intake):
            kept.append(image)
            headers.append(read_header(data))
            offsets.append(pack.tell() if pack else None)
            sizes.append(len(data))
            if pack:
                pack.write(data)
    if not intake.predicting:
        check_classes(kept, unreadable=len(placed) - len(kept))
    paths = [image.member.path for image in kept]
    index = [paths, [each.label for each in kept], [each.split for each in kept], offsets, sizes]
    pq.write_table(pa.table(index, schema=_INDEX_SCHEMA), intake.stored / INDEX_FILE)
    facts = ImageFacts(
        train_counts=_class_counts(kept, "train"),
        validation_counts=_class_counts(kept, "validation"),
        width=median_low(header.width for header in headers),
        height=median_low(header.height for header in headers),
        grey=all(header.grey for header in headers),
    )
    classes = list(facts.train_counts) or None
    return Manifest(kind="images", rows=len(kept), classes=classes, images=facts)


def _whole_images(placed: list[Placed], intake: Intake) -> Iterator[tuple[Placed, bytes]]:
    for image in placed:
        name = shown(image.member.path)
        try:
            if image.member.size > MAX_IMAGE_BYTES:
                raise BadImage(f"it is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
            data = image.member.read(image.member.size)
            decode_image(data, _CHECK_SIZE)
        except BadImage as error:
            if intake.predicting:
                raise Refusal(
                    "file", f"{name} cannot be read: {error}. Replace or remove it."
                ) from error
            intake.warn("bad_images", "Skipped images that cannot be read", f"{name}, as {error}")
        else:
            yield image, data


def _class_counts(images: list[Placed], split: str) -> dict[str, int]:
    counts = Counter(image.label for image in images if image.label and image.split == split)
    return {label: counts[label] for label in sorted(counts, key=natural_order)}
