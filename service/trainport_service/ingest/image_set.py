"""Checks every image of an archive or folder, and stores them with an index."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import mean, median_low

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainport.images import (
    USUAL_WHITES,
    BadImage,
    ImageHeader,
    decode_image,
    deep_values,
    read_header,
)
from trainport.manifest import IMAGES_FILE, INDEX_FILE, ImageFacts, Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.image_layout import (
    Placed,
    check_classes,
    natural_order,
    place_images,
    place_without_classes,
)
from trainport_service.ingest.intake import Intake, shown
from trainport_service.ingest.label_table import LabelTable, read_label_table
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
# An image's darkest value, the bounds of all but a few of its pixels, and its brightest.
_QUANTILES = (0, 0.001, 0.999, 1)
_FEW_LEVELS = 16


def store_images(
    members: list[Member], others: list[Member], intake: Intake, *, in_place: bool = False
) -> Manifest:
    if intake.predicting:
        placed, table = [Placed(member, None, "train") for member in members], None
    else:
        placed, table = _label(members, others, intake)
    for other in others:
        if table is None or other.path != table.path:
            intake.warn("other_files", "Skipped files that are not images", shown(other.path))
    kept: list[Placed] = []
    headers: list[ImageHeader] = []
    offsets: list[int | None] = []
    sizes: list[int] = []
    deep_quantiles: list[np.ndarray] = []
    all_dark = True
    unreadable: list[str] = []
    with ExitStack() as stack:
        pack = None if in_place else stack.enter_context((intake.stored / IMAGES_FILE).open("wb"))
        for image, data in _whole_images(placed, unreadable, intake):
            kept.append(image)
            headers.append(read_header(data))
            offsets.append(pack.tell() if pack else None)
            sizes.append(len(data))
            if image.split == "train" and not intake.predicting:
                if headers[-1].grey and (values := deep_values(data)).size:
                    deep_quantiles.append(np.quantile(values, _QUANTILES))
                elif all_dark:
                    all_dark = np.asarray(decode_image(data, _CHECK_SIZE)).max() < _FEW_LEVELS
            if pack:
                pack.write(data)
    if not intake.predicting:
        _check_what_is_left(kept, unreadable, has_classes=placed[0].label is not None)
        _warn_of_cropping(headers, intake)
        if all_dark and not deep_quantiles:
            intake.warn(
                "dark_images",
                "Every image is almost black. Colour of 16 bits is read by its upper 8: scale such "
                "images to the full range, or save them in grey.",
            )
    paths = [image.member.path for image in kept]
    index = [paths, [each.label for each in kept], [each.split for each in kept], offsets, sizes]
    pq.write_table(pa.table(index, schema=_INDEX_SCHEMA), intake.stored / INDEX_FILE)
    facts = ImageFacts(
        train_counts=_class_counts(kept, "train"),
        validation_counts=_class_counts(kept, "validation"),
        width=median_low(header.width for header in headers),
        height=median_low(header.height for header in headers),
        grey=all(header.grey for header in headers),
        levels=_levels(np.array(deep_quantiles), intake) if deep_quantiles else None,
        held_out_without_class=sum(each.split != "train" and not each.label for each in kept),
    )
    classes = list(facts.train_counts) or None
    return Manifest(
        format_version=2 if facts.levels or table else 1,
        kind="images",
        rows=len(kept),
        columns=table.store([image.member for image in kept], intake) if table else [],
        classes=classes,
        images=facts,
    )


def _label(
    images: list[Member], others: list[Member], intake: Intake
) -> tuple[list[Placed], LabelTable | None]:
    """Class folders come first: with them, a table adds columns and changes nothing else."""
    others = [each for each in others if not (each.is_paperwork() or intake.is_for_member)]
    try:
        with intake.trial():
            placed = place_images(images, intake)
            check_classes(placed)
    except Refusal:
        if not (table := read_label_table(others, images, intake)):
            raise
        _warn_of_images_without_row(images, table, "Left out images that have no row", intake)
        return place_without_classes(list(table.rows), intake), table
    try:
        with intake.trial():
            table = read_label_table(others, images, intake)
    except Refusal as refusal:
        summary = "The folders are the classes, and no table is used"
        intake.warn("unused_table", f"{summary}. {refusal.message}")
        return placed, None
    if table:
        intake.warn(
            "folders_and_table",
            f"The folders are the classes, unless dataset.target names a column of "
            f"{shown(table.path)}.",
        )
        summary = "A job with dataset.target leaves out the images that have no row"
        _warn_of_images_without_row([each.member for each in placed], table, summary, intake)
    return placed, table


def _warn_of_images_without_row(
    images: list[Member], table: LabelTable, summary: str, intake: Intake
) -> None:
    for image in images:
        if image not in table.rows:
            intake.warn("images_without_row", summary, shown(image.path))


def _levels(quantiles: np.ndarray, intake: Intake) -> tuple[float, float]:
    """One black and one white for all deep images, so that a brighter one stays brighter."""
    black, low = quantiles[:, :2].min(axis=0).tolist()
    high, white = quantiles[:, 2:].max(axis=0).tolist()
    if 0 < (high - low) * _FEW_LEVELS < white - black:
        black, white = low, high  # A few hot pixels would leave the rest too few levels.
    usual = next((top for top in USUAL_WHITES if white <= top), white)
    if black == white:
        black, white = min(0, black), usual
    elif black >= 0 and (white - black) * 4 >= usual:
        black, white = 0, usual
    intake.warn(
        "deep_images",
        f"Images of more than 8 bits are read with {black:g} as black and {white:g} as white, in "
        "prediction too.",
    )
    return black, white


def _warn_of_cropping(headers: list[ImageHeader], intake: Intake) -> None:
    lost = [1 - min(each.width, each.height) / max(each.width, each.height) for each in headers]
    much = [share for share in lost if share > 1 / 4]
    if len(much) * 10 >= len(lost):
        intake.warn(
            "images_cropped",
            f"A model sees only an image's central square. That crops {mean(much):.0%}, on "
            f"average, off {len(much):,} of the {len(lost):,} images. If their edges matter, set "
            "dataset.fit to pad or stretch.",
        )


def _check_what_is_left(kept: list[Placed], unreadable: list[str], *, has_classes: bool) -> None:
    if not has_classes:
        if sum(image.split == "train" for image in kept) < 2:
            cause = f" One cannot be read: {unreadable[0]}." if unreadable else ""
            raise Refusal(
                "file",
                f"Fewer than two images that have a row are left to train on.{cause} Check the "
                "images, and their names in the table.",
            )
        return
    try:
        check_classes(kept)
    except Refusal:
        raise Refusal(
            "file",
            f"{len(unreadable):,} of the {len(kept) + len(unreadable):,} images cannot be read, "
            f"which leaves a class with none to train on. One is {unreadable[0]}. Replace them.",
        ) from None


def _whole_images(
    placed: list[Placed], unreadable: list[str], intake: Intake
) -> Iterator[tuple[Placed, bytes]]:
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
            unreadable.append(f"{name}, as {error}")
            intake.warn("bad_images", "Skipped images that cannot be read", unreadable[-1])
        else:
            yield image, data


def _class_counts(images: list[Placed], split: str) -> dict[str, int]:
    counts = Counter(image.label for image in images if image.label and image.split == split)
    return {label: counts[label] for label in sorted(counts, key=natural_order)}
