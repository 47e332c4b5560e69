"""A zip, a tar or a folder: images with their labels, or one file in another format."""

import json
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from chardet import EncodingEra

from trainport.images import ListedFile, fingerprint, is_junk, list_folder
from trainport.manifest import LISTING_FILE, Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.encoding import detect_encoding
from trainport_service.ingest.image_set import store_images
from trainport_service.ingest.intake import Intake, Source, listed, refusing_damage, shown
from trainport_service.ingest.limits import MAX_MEMBERS
from trainport_service.ingest.members import Member

_UTF8_NAME_FLAG = 0x800
_ZIP_TAIL_BYTES = 98  # The three end records of a zip64 without a comment.
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(?P<members>.{8}).{16}PK\x06\x07", re.DOTALL)
_Item = TypeVar("_Item")


class _Entry(NamedTuple):
    name: bytes | str
    """Bytes where the archive does not state the encoding."""
    size: int
    is_file: bool
    open: Callable[[], IO[bytes]]


def recognises(source: Source) -> bool:
    is_tar = source.head[257:263] in (b"ustar\0", b"ustar ")
    return is_tar or source.archive is not None or source.path.is_dir()


def read(source: Source, intake: Intake) -> Manifest | Path:
    if source.path.is_dir():
        return _read_folder(source.path, intake)
    if source.archive is not None:
        return _read_members(_members(list(_zip_entries(source.archive)), intake), intake)
    with source.path.open("rb") as file:
        with refusing_damage("The tar file"):
            tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
            entries = _within_limit(_tar_entries(tar))
            file.seek(tar.offset)
            # tarfile takes a cut between two members for the end.
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end mark")
        intake.check_unpacked(sum(entry.size for entry in entries))
        return _read_members(_members(entries, intake), intake)


def stated_members(zip_path: Path) -> int:
    """By its zip64 end record, else 0. zipfile takes a minute to tell, as it lists them all."""
    with zip_path.open("rb") as file:
        file.seek(max(0, zip_path.stat().st_size - _ZIP_TAIL_BYTES))
        end = _ZIP64_END.search(file.read())
    return int.from_bytes(end["members"], "little") if end else 0


def too_many_members() -> Refusal:
    return Refusal("file", f"It holds more than {MAX_MEMBERS:,} files. Send a part of them.")


def _within_limit(items: Iterable[_Item]) -> list[_Item]:
    first = list(islice(items, MAX_MEMBERS + 1))
    if len(first) > MAX_MEMBERS:
        raise too_many_members()
    return first


def _read_folder(folder: Path, intake: Intake) -> Manifest | Path:
    def open_file(path: str) -> IO[bytes]:
        return (folder / path).open("rb")

    listing = _within_limit(list_folder(folder))
    for file in listing:
        if not _is_utf8(os.fsencode(file.path)):
            raise Refusal("file", f"The name {shown(file.path)} is not UTF-8. Rename it.")
    members = [Member(file.path, file.size, partial(open_file, file.path)) for file in listing]
    return _read_members(members, intake, listing)


def _read_members(
    members: list[Member], intake: Intake, listing: list[ListedFile] | None = None
) -> Manifest | Path:
    """`listing` is that of a folder, whose images stay in place."""
    images, others = list[Member](), list[Member]()
    for member in members:
        (images if member.is_image() else others).append(member)
    data = [member for member in others if not member.is_paperwork()]
    if images:
        manifest = store_images(images, others, intake, in_place=listing is not None)
        if listing is None:
            return manifest
        skipped = {member.path for member in others}
        listing = [file for file in listing if file.path not in skipped]
        (intake.stored / LISTING_FILE).write_text(json.dumps(listing))
        return manifest.model_copy(update={"fingerprint": fingerprint(listing)})
    if not data:
        raise Refusal("file", "It holds no images and no table. Check what was packed.")
    if len(data) > 1:
        raise Refusal(
            "file",
            f"It holds no images and several files: {listed(member.path for member in data)}. "
            "Send one table at a time.",
        )
    with refusing_damage(shown(data[0].path)), data[0].open() as packed:
        return intake.unpack(packed)


def _zip_entries(archive: zipfile.ZipFile) -> Iterator[_Entry]:
    for info in archive.infolist():
        # zipfile reads a name that is not marked as UTF-8 as code page 437, which keeps its bytes.
        marked = info.flag_bits & _UTF8_NAME_FLAG or info.filename != info.orig_filename
        name = info.filename if marked else info.filename.encode("cp437")
        if not info.filename.endswith(("/", "\\")):
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            yield _Entry(name, info.file_size, not is_link, partial(archive.open, info))


def _tar_entries(tar: tarfile.TarFile) -> Iterator[_Entry]:
    def open_member(info: tarfile.TarInfo) -> IO[bytes]:
        file = tar.extractfile(info)
        assert file is not None
        return file

    for info in tar:
        if not info.isdir():
            name = info.name.encode("utf-8", "surrogateescape")
            yield _Entry(name, info.size, info.isfile(), partial(open_member, info))


def _members(entries: list[_Entry], intake: Intake) -> list[Member]:
    """The plain files, by their decoded names. No name is ever used to write."""
    undecoded = [entry.name for entry in entries if isinstance(entry.name, bytes)]
    encoding = _names_encoding(undecoded, intake)
    members = []
    for entry in entries:
        name = entry.name if isinstance(entry.name, str) else entry.name.decode(encoding, "replace")
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if ".." in parts or not entry.is_file:
            intake.warn("unsafe_members", "Skipped links and names with '..'", shown(name))
        elif parts and not any(map(is_junk, parts)):
            members.append(Member("/".join(parts), entry.size, entry.open))
    return members


def _names_encoding(names: list[bytes], intake: Intake) -> str:
    foreign = [name for name in names if not _is_utf8(name)]
    if not foreign:
        return "utf-8"
    if intake.options.encoding:
        return intake.options.encoding
    parts = dict.fromkeys(part for name in foreign for part in name.split(b"/"))
    # Windows writes names in its DOS code page.
    encoding = detect_encoding(b"\n".join(parts), EncodingEra.MODERN_WEB | EncodingEra.DOS)
    intake.warn(
        "names_guessed",
        f"The names in the archive are not UTF-8 and were read as {encoding}, which gives "
        f"{shown(foreign[0].decode(encoding, 'replace'))}. If that is wrong, set `encoding`.",
    )
    return encoding


def _is_utf8(name: bytes) -> bool:
    return name.decode("utf-8", "ignore").encode() == name
