"""Moves all stored files between the data folder and a bucket, or between two buckets.

The database names one place at every moment, and all files are there. It also remembers the other
place of a move, as `spare_storage`, so that a move that was cut off at any point can be finished.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sqlmodel import Session, select

from trainport.settings import ServiceSettings
from trainport_service.database.backends.sqlite import Sqlite
from trainport_service.database.opening import backend_of, open_database
from trainport_service.database.store import recorded_files
from trainport_service.errors import CannotStart
from trainport_service.storage import BLOCK_BYTES, folder_of
from trainport_service.storage.bucket import Bucket
from trainport_service.storage.opening import require_present, require_unused
from trainport_service.tables import InstallationRow
from trainport_service.upkeep import backup_hold
from trainport_service.upkeep.places import Place, open_place

_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Moved:
    files: int
    missing: int


def move(settings: ServiceSettings, on_progress: Callable[[int, int], None]) -> Moved:
    """To `settings.storage`. No service may be running."""
    data_dir, goal, backend = settings.data_dir, settings.storage, backend_of(settings)
    if not data_dir.is_dir() or (isinstance(backend, Sqlite) and not backend.path.is_file()):
        raise CannotStart(
            f"{data_dir} is no service's data folder. Give the --data-dir and --database-url "
            "that the service has."
        )
    with open_database(settings) as database, backup_hold.hold(data_dir):
        with Session(database.reader) as session:
            row, recorded = session.exec(select(InstallationRow)).one(), recorded_files(session)

        def note(storage: str, spare: str | None) -> None:
            with Session(database.writer) as session, session.begin():
                stored = session.get_one(InstallationRow, row.id)
                stored.storage, stored.spare_storage = storage, spare

        source = open_place(row.storage, data_dir, row.id)
        if recorded:
            bucket = source if isinstance(source, Bucket) else None
            require_present(bucket, folder_of(data_dir, row.id), len(recorded))
        if row.spare_storage not in (None, goal):
            open_place(str(row.spare_storage), data_dir, row.id).clear()
            note(row.storage, None)
        present = recorded & source.whole_names()
        if row.storage != goal:
            target = open_place(goal, data_dir, row.id)
            if isinstance(target, Bucket) and row.spare_storage != goal:
                require_unused(target)
            note(row.storage, goal)
            target.mark()
            _copy_all(source, target, present, on_progress)
            note(goal, row.storage)
            source.clear()
            note(goal, None)
    return Moved(len(present), len(recorded - present))


def _copy_all(
    source: Place, target: Place, names: set[str], on_progress: Callable[[int, int], None]
) -> None:
    # Those that an earlier run has copied are compared too: it may have ended before it could.
    copied = target.whole_names()

    def copy(name: str) -> None:
        expected = _sha256(source, name)
        if name in copied and _sha256(target, name) == expected:
            return
        with source.open(name) as file:
            target.put(name, file)
        if _sha256(target, name) != expected:
            raise CannotStart(f"{target.url}/{name} differs from the file that was sent there.")

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        try:
            for done, _ in enumerate(pool.map(copy, sorted(names)), 1):
                on_progress(done, len(names))
        except BaseException:
            # Or the files under way would be waited for.
            source.close()
            target.close()
            raise


def _sha256(place: Place, name: str) -> str:
    digest = hashlib.sha256()
    with place.open(name) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
