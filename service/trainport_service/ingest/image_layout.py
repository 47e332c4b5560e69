"""Reads each image's class and split from the folders that it lies in."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from trainport.refusal import Refusal
from trainport.spec import MAX_CLASSES
from trainport_service.ingest.image_names import count_wrappers
from trainport_service.ingest.intake import Intake, listed, shown
from trainport_service.ingest.members import Member

_FILLER = "(set|data|dataset|images?|imgs?|files|pics|photos)"
_SPLIT_WORDS = {
    "train": re.compile(rf"(?<![a-z])train(ing)?{_FILLER}?(?![a-z])|训练"),
    "validation": re.compile(rf"(?<![a-z])(val|valid|validation|dev|eval){_FILLER}?(?![a-z])|验证"),
    "test": re.compile(rf"(?<![a-z])test(ing)?{_FILLER}?(?![a-z])|测试"),
}
# Unlike "train", "valid" and "test tube", these are hardly ever classes.
_HELD_OUT_NAME = re.compile(rf"(?i)(test(ing)?|val(idation)?|测试集?|验证集?)[\W_]?{_FILLER}?\d*")
_LAYOUT_ADVICE = (
    "Put each class in a folder of its own, such as cats/1.jpg and dogs/2.jpg, or add a table with "
    "each image's file name and label."
)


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
    if _has_splits_within_classes(folders):
        folders = _splits_first(folders)
    splits = {name: _split_of(name) for name in folders}
    # A class may be called "train" as well, but then it holds images and not folders.
    train = [name for name in folders if splits[name] == "train" and _nested(folders[name])]
    if not train:
        if len(folders) > 1 and all(splits.values()):
            raise Refusal("file", f"{listed(folders)} hold no training classes. {_LAYOUT_ADVICE}")
        _refuse_a_part_among_classes(folders)
        _warn_of_shared_subfolders(folders, intake)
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
    _warn_of_shared_subfolders(classes, intake)
    placed = _labelled(classes, "train")
    if held_out:
        held_out_classes = _unwrapped(folders.pop(held_out[0]), intake, frozenset(classes))
        placed += _labelled(held_out_classes, "validation")
    for name, unused in folders.items():
        summary = "Left out folders that are neither the training nor the validation classes"
        intake.warn("unused_folders", summary, f"{shown(name)} ({len(unused):,} images)")
    return placed


def place_without_classes(members: list[Member], intake: Intake) -> list[Placed]:
    """For images that a table labels. Folders count only as the training and the held-out part."""
    members = sorted(members, key=lambda member: member.path)
    folders = [member.path.split("/")[:-1] for member in members]
    wrappers = count_wrappers([member.path for member in members])
    splits = [next(filter(None, map(_split_of, each[wrappers:])), None) for each in folders]
    present = set(splits)
    held_out = next((split for split in ("validation", "test") if split in present), "")
    placed = []
    for member, split in zip(members, splits, strict=True):
        if "train" not in present or split in ("train", None):
            placed.append(Placed(member, None, "train"))
        elif split == held_out:
            placed.append(Placed(member, None, "validation"))
        else:
            summary = "Left out the test images, as there are others to validate on"
            intake.warn("unused_folders", summary, shown(member.path))
    return placed


def check_classes(images: list[Placed]) -> None:
    classes = {image.label for image in images if image.label and image.split == "train"}
    if len(classes) < 2:
        found = f"is only the class {listed(classes)}" if classes else "are no class folders"
        raise Refusal("file", f"There {found}; two are needed. {_LAYOUT_ADVICE}")
    if len(classes) > MAX_CLASSES:
        raise Refusal(
            "file",
            f"There are {len(classes):,} class folders; the limit is {MAX_CLASSES:,}. Merge some.",
        )
    if unknown := sorted({image.label for image in images if image.label} - classes):
        raise Refusal(
            "file",
            f"The validation folder has classes that training lacks: {listed(unknown)}. "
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


def _subfolders(entries: list[_Entry]) -> set[str]:
    return {entry.folders[0] if entry.folders else "" for entry in entries}


def _has_splits_within_classes(folders: dict[str, list[_Entry]]) -> bool:
    """As in cat/train, cat/test, dog/train and dog/test."""
    inner = [set(map(_split_of, _subfolders(entries))) for entries in folders.values()]
    return len(inner) > 1 and all("train" in splits and None not in splits for splits in inner)


def _splits_first(folders: dict[str, list[_Entry]]) -> dict[str, list[_Entry]]:
    splits = defaultdict(list)
    for label, entries in folders.items():
        for (split, *deeper), member in entries:
            splits[split].append(_Entry((label, *deeper), member))
    return splits


def _refuse_a_part_among_classes(classes: dict[str, list[_Entry]]) -> None:
    for name in filter(_HELD_OUT_NAME.fullmatch, classes):
        deeper, member = classes[name][0]
        wrappers = member.path.split("/")[: -len(deeper) - 2]
        if "train" not in map(_split_of, wrappers):
            raise Refusal(
                "file",
                f"The folder {shown(name)} is named like a held-out part, but lies among the "
                "classes. Move the classes into a folder `train`, and this too if it is one.",
            )


def _warn_of_shared_subfolders(classes: dict[str, list[_Entry]], intake: Intake) -> None:
    """batch1/cat and batch2/cat have the very shape of cat/indoor and dog/indoor."""
    counts = Counter(name for entries in classes.values() for name in _subfolders(entries) if name)
    if len(shared := [name for name, count in counts.items() if count > 1]) > 1:
        intake.warn(
            "shared_subfolders",
            f"The outer folders, {listed(classes)}, were taken for the classes, but several of "
            f"them hold the folders {listed(shared)}. If those are the classes, move them to the "
            "top and send the images again.",
        )


def _split_of(folder: str) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).casefold()
    return next((split for split, words in _SPLIT_WORDS.items() if words.search(name)), None)


def _labelled(folders: dict[str, list[_Entry]], split: str) -> list[Placed]:
    return [Placed(entry.member, name, split) for name in folders for entry in folders[name]]
