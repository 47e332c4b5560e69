"""The data folder and a bucket, alike, for the programs that copy all stored files."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from trainport.files import atomic, sync_to_disk
from trainport.settings import LOCAL
from trainport_service.storage import BLOCK_BYTES, folder_of, is_file_id
from trainport_service.storage.bucket import Bucket


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = str(path)

    def mark(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        sync_to_disk(self.path.parent)

    def is_used(self) -> bool:
        return self.path.exists()

    def whole_names(self) -> set[str]:
        return {path.name for path in self.path.glob("*") if is_file_id(path.name)}

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def put(self, name: str, source: BinaryIO) -> None:
        with atomic(self.path / name) as partial, partial.open("wb") as file:
            shutil.copyfileobj(source, file, BLOCK_BYTES)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        """The folder stays, for the service's temporary files."""
        self.delete(self.whole_names())

    def close(self) -> None:
        pass


Place = Folder | Bucket


def open_place(place: str, data_dir: Path, installation: str) -> Place:
    if place == LOCAL:
        return Folder(folder_of(data_dir, installation))
    return Bucket(place, installation)
