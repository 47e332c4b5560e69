"""Decoding images and listing folders, in one way for upload, training and prediction."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# Pillow reads dozens more, some through outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_PIXELS = 120_000_000
IMAGE_NAME = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|avif|hei[cf])$", re.I)
_JUNK_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "icon\r"})
_HIGHEST_MARK_FOR_NO_DATA = -999
_SATURATED = (2**12 - 1, 2**14 - 1, 2**15 - 1, 2**16 - 1)
_ORIENTATIONS_ON_THE_SIDE = (5, 6, 7, 8)
USUAL_WHITES = (1, 255, 65_535)


class BadImage(ValueError):
    """The bytes are not a whole image in a known format. The message says which, in a clause."""


class ImageHeader(NamedTuple):
    width: int
    height: int
    grey: bool


class ListedFile(NamedTuple):
    path: str
    """Relative to the folder, with forward slashes."""
    size: int
    modified_seconds: int


def decode_image(
    data: bytes, size_hint: int | None = None, levels: tuple[float, float] | None = None
) -> Image.Image:
    """The upright 8-bit RGB image in `data`, or else `BadImage`.

    With `size_hint`, a large JPEG may come out smaller, and much sooner, but never with a side
    shorter than the hint. `levels` are the values for black and white in grey of more than 8 bits.
    """
    with _opened(data) as image:
        if size_hint:
            image.draft(None, (size_hint, size_hint))
        image.load()
        return _to_rgb(_upright(image), levels)


def deep_values(data: bytes) -> np.ndarray:
    """The measured values of a grey image of more than 8 bits. Any other image has none."""
    with _opened(data) as image:
        values = np.asarray(image if _is_deep(image) else [], dtype=np.float32)
    values = values[np.isfinite(values)]
    # A mark for "no data" or a saturated sensor lies far from all else, and would flatten it.
    for mark in (values.min(), values.max()) if values.size else ():
        rest = values[values != mark]
        is_mark = mark <= _HIGHEST_MARK_FOR_NO_DATA or mark in _SATURATED
        if is_mark and rest.size and np.abs(rest).max() < abs(mark) / 2:
            values = rest
    return np.asarray(values)


def read_header(data: bytes) -> ImageHeader:
    """The upright size of an image and whether it is stored in grey. It may still be cut short."""
    with _opened(data) as image:
        on_the_side = _orientation(image) in _ORIENTATIONS_ON_THE_SIDE
        # Pillow itself reports a TIFF's size as it is when upright.
        swap = on_the_side and image.format != "TIFF"
        width, height = image.size[::-1] if swap else image.size
        return ImageHeader(width, height, Image.getmodebase(image.mode) == "L")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        # Pillow warns of damaged metadata and of sizes that our own limit allows.
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(too_large)
            yield image
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except UnidentifiedImageError:
        raise BadImage(f"it is not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise BadImage(f"it is damaged or cut short ({error})") from error


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):  # Broken metadata does not spoil the picture.
        return 1


def _upright(image: Image.Image) -> Image.Image:
    orientation = _orientation(image)
    if orientation not in range(2, 9):
        return image
    # Pillow writes the other tags back after turning, and fails on odd ones. So it gets only this.
    turned = image.copy()
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    turned.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(turned, in_place=True)
    return turned


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_rgb(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if _is_deep(image):
        image = _to_eight_bits(image, levels)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    """Scale deep grey down. Pillow's `convert` would clip it to white."""
    black, white = levels or (0, 65_535)
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), nan=black)
    if levels is None and image.mode == "F":
        white = next((top for top in USUAL_WHITES if values.max() <= top), white)
    scaled = (values.clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(np.uint8))


def is_junk(name: str) -> bool:
    """Whether a file or folder of this name was left by an operating system or a tool."""
    return name.startswith((".", "~$")) or name.casefold() in _JUNK_NAMES


def list_folder(folder: Path) -> Iterator[ListedFile]:
    """Every file below `folder`, in a fixed order, without junk.

    A link counts only if it leads to a file inside the folder.
    """
    root = folder.resolve()
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(root / prefix) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            if is_junk(entry.name) or (entry.is_symlink() and not _stays_inside(entry.path, root)):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{prefix}{entry.name}/")
            elif entry.is_file():
                stat = entry.stat()
                # Whole seconds: two machines may see a shared disk's times in different detail.
                yield ListedFile(prefix + entry.name, stat.st_size, int(stat.st_mtime))


def _stays_inside(link: str, root: Path) -> bool:
    try:
        return Path(os.path.realpath(link, strict=True)).is_relative_to(root)
    except OSError:
        return False


def changes_since(recorded: list[ListedFile], folder: Path) -> list[str]:
    """What has happened to a folder's images, in clauses. Other files may come and go."""
    before, changes = {file.path: file for file in recorded}, []
    for file in list_folder(folder):
        if earlier := before.pop(file.path, None):
            changes += [f"{file.path!r} was modified"] * (earlier != file)
        elif IMAGE_NAME.search(file.path):
            changes.append(f"{file.path!r} is new")
    return changes + [f"{path!r} is gone" for path in before]


def fingerprint(listing: Iterable[ListedFile]) -> str:
    """A digest of `list_folder` that changes when a file is added, removed, renamed or edited."""
    digest = hashlib.sha256()
    for file in listing:
        digest.update(os.fsencode(f"{file.path}\0{file.size}\0{file.modified_seconds}\0"))
    return digest.hexdigest()
