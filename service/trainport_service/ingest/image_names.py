"""Finds the image that a table's cell names: with or without folders or extension, in any case."""

import posixpath
import unicodedata
from collections import defaultdict
from typing import NamedTuple

from trainport.images import IMAGE_NAME


class Match(NamedTuple):
    closeness: tuple[int, ...]
    images: list[int]
    """Several if they fit equally well."""


class ImageNames:
    def __init__(self, paths: list[str], table_path: str) -> None:
        self._paths = [unicodedata.normalize("NFC", path) for path in paths]
        self._wrappers = count_wrappers(paths)
        folder, slash, name = table_path.casefold().rpartition("/")
        # train/labels.csv and train.csv both speak of the images in train/.
        self._homes = folder + slash, f"{folder}{slash}{name.partition('.')[0]}/"
        self._by_ending: defaultdict[str, list[int]] = defaultdict(list)
        for image, path in enumerate(self._paths):
            for ending in _endings(path):
                self._by_ending[ending].append(image)

    def find(self, cell: object) -> Match | None:
        name = "" if cell is None else str(cell).replace("\\", "/")
        endings = _endings(name)
        for ending in endings:
            parts = ending.count("/") + 1
            # A name may have more folders than the archive, but no others.
            fitting = [
                image
                for image in self._by_ending.get(ending, ())
                if parts == len(endings) or parts >= self._depth(image)
            ]
            if fitting:
                ranks = [(parts, *self._closeness(name, self._paths[image])) for image in fitting]
                best = max(ranks)
                return Match(best, [i for i, r in zip(fitting, ranks, strict=True) if r == best])
        return None

    def _depth(self, image: int) -> int:
        """The parts of its path below the folders that hold all images."""
        return self._paths[image].count("/") + 1 - self._wrappers

    def _closeness(self, name: str, path: str) -> tuple[bool, ...]:
        given, own = name.rpartition("/")[2], path.rpartition("/")[2]
        bare = IMAGE_NAME.sub("", own)
        return (
            given.casefold() == own.casefold(),
            given in (own, bare),
            path.endswith(name),
            *(path.casefold().startswith(home) for home in self._homes),
        )


def count_wrappers(paths: list[str]) -> int:
    """How many folders hold all of these files."""
    shared = posixpath.commonpath({posixpath.dirname(path) for path in paths} or {""})
    return len(shared.split("/")) if shared else 0


def _endings(path: str) -> list[str]:
    """The path from each of its folders on, the longest first, as it is compared."""
    parts = [part for part in IMAGE_NAME.sub("", path).casefold().split("/") if part.strip(".")]
    if parts and parts[-1].isdecimal():  # A spreadsheet drops the zeros of 0042.
        parts[-1] = parts[-1].lstrip("0") or "0"
    return ["/".join(parts[first:]) for first in range(max(0, len(parts) - 32), len(parts))]
