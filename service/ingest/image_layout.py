"""Reads each image's class and split from the folders that it lies in."""

import re
import unicodedata
from collections import defaultdict
from typing import NamedTuple

from service.ingest.intake import Intake, listed, shown
from service.ingest.members import Member
from trainport.manifest import MAX_CLASSES
from trainport.refusal import Refusal

_SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])|训练"),
    "validation": re.compile(r"(?<![a-z])(val|valid|validation|dev|eval)(set|data)?(?![a-z])|验证"),
    "test": re.compile(r"(?<![a-z])test(ing)?(set|data)?(?![a-z])|测试"),
}
_LAYOUT_ADVICE = "Put each class in a folder of its own, such as cats/1.jpg and dogs/2.jpg."


class Placed(NamedTuple):
    member: Member
    label: str | None
    split: str


class _Entry(NamedTuple):
    folders: tuple[str, ...]
    """The folders still to be understood, outermost first."""
    member: Member


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts 2 before 10."""
    parts = re.findall(r"([^0-9]*)([0-9]{0,100})", name)
    return [(text, int(digits or -1), digits) for text, digits in parts]


def place_images(members: list[Member], intake: Intake) -> list[Placed]:
    """The images in the order of their paths, so that the way of packing makes no difference."""
    entries = [
        _Entry(tuple(unicodedata.normalize("NFC", member.path).split("/")[:-1]), member)
        for member in sorted(members, key=lambda member: member.path)
    ]
    folders = _unwrapped(entries, intake)
    splits = {name: _split_of(name) for name in folders}
    # A class may be called "train" as well, but then it holds images and not folders.
    train = [name for name in folders if splits[name] == "train" and _nested(folders[name])]
    if not train:
        if len(folders) > 1 and all(splits.values()):
            raise Refusal("file", f"{listed(folders)} hold no training classes. {_LAYOUT_ADVICE}")
        return _labelled(folders, "train")
    held_out = [
        name
        for split in ("validation", "test")
        for name in folders
        if splits[name] == split and _nested(folders[name])
    ]
    if len(train) > 1:
        raise Refusal("file", f"Each of {listed(train)} seems to be for training. Keep one.")
    classes = _unwrapped(folders.pop(train[0]), intake)
    placed = _labelled(classes, "train")
    if held_out:
        held_out_classes = _unwrapped(folders.pop(held_out[0]), intake, frozenset(classes))
        placed += _labelled(held_out_classes, "validation")
    for name, unused in folders.items():
        summary = "Left out folders that are neither the training nor the validation classes"
        intake.warn("unused_folders", summary, f"{shown(name)} ({len(unused):,} images)")
    return placed


def check_classes(images: list[Placed], unreadable: int = 0) -> None:
    classes = {image.label for image in images if image.label and image.split == "train"}
    after = f" after {unreadable:,} unreadable images were skipped" if unreadable else ""
    if len(classes) < 2:
        found = f"only the class {listed(classes)}" if classes else "no class folders"
        raise Refusal("file", f"There are {found}{after}; two are needed. {_LAYOUT_ADVICE}")
    if len(classes) > MAX_CLASSES:
        raise Refusal(
            "file",
            f"There are {len(classes):,} class folders; the limit is {MAX_CLASSES:,}. Merge some.",
        )
    if unknown := sorted({image.label for image in images if image.label} - classes):
        raise Refusal(
            "file",
            f"The validation folder has classes that training lacks{after}: {listed(unknown)}. "
            "Rename or remove them, or add training images.",
        )


def _unwrapped(
    entries: list[_Entry], intake: Intake, classes: frozenset[str] = frozenset()
) -> dict[str, list[_Entry]]:
    """The entries by folder, below any folders that only wrap others."""
    while True:
        folders = defaultdict(list)
        for entry in entries:
            if entry.folders:
                folders[entry.folders[0]].append(_Entry(entry.folders[1:], entry.member))
            else:
                summary = "Skipped images outside the class folders"
                intake.warn("images_without_class", summary, shown(entry.member.path))
        if len(folders) != 1:
            return folders
        [(name, entries)] = folders.items()
        if name in classes or not _nested(entries):
            return folders


def _nested(entries: list[_Entry]) -> bool:
    return sum(bool(entry.folders) for entry in entries) * 2 > len(entries)


def _split_of(folder: str) -> str | None:
    name = folder.casefold()
    return next((split for split, words in _SPLIT_WORDS.items() if words.search(name)), None)


def _labelled(folders: dict[str, list[_Entry]], split: str) -> list[Placed]:
    return [Placed(entry.member, name, split) for name in folders for entry in folders[name]]
